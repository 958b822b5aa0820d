"""An inference engine and server for quantized Mistral- and Llama-family models."""
