"""Tables: CSV, TSV and Parquet in, and the same rows out with their answers added."""
