"""The first peer: llama.cpp from llama-cpp-python's source package, built for this processor."""

import os
import re
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.programs import run
from halfbyte.frontend.speed import Timing, Workload
from halfbyte.machine import usable_cores
from halfbyte.native import ISA_VARIABLE, open_device

VERSION = "0.3.38"
_PROGRAMS = ["llama-batched-bench", "llama-completion", "llama-quantize"]
_LEFT_OUT = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP"]
# What its build must report, given the instruction set that halfbyte found.
_FEATURES = {
    "avx2": "AVX2",
    "avx_vnni": "AVX_VNNI",
    "avx512": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "amx": "AMX_INT8",
    "neon": "DOTPROD",
}
_AVX2 = ["SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"]


class LlamaCpp:
    name = "llama.cpp"

    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        self._source = folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
        self._programs = folder / "llama.cpp" / "bin"
        if not self._source.exists():
            self._download()
        self._build()

    def _download(self) -> None:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", self._folder]
        run(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
        with tarfile.open(self._folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(self._folder, filter="data")

    def _build(self) -> None:
        """Builds for this processor, or for AVX2 alone if halfbyte is held to that."""
        print("Building llama.cpp", file=sys.stderr)
        # Without a barrier, GCC 12 drops the stores to AMX's configuration, and ldtilecfg faults.
        amx = self._source / "ggml" / "src" / "ggml-cpu" / "amx" / "mmq.cpp"
        load, barrier = "_tile_loadconfig(", 'asm("" :: "r"(&tc) : "memory"); '
        if barrier not in (text := amx.read_text()):
            amx.write_text(text.replace(load, barrier + load))
        native = os.environ.get(ISA_VARIABLE) != "avx2"
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DBUILD_SHARED_LIBS=OFF"]
        options += [f"-DGGML_NATIVE={native}", *(f"-DGGML_{name}={not native}" for name in _AVX2)]
        options += [f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT]
        run("cmake", "-S", self._source, "-B", self._programs.parent, *options)
        run("cmake", "--build", self._programs.parent, "-j", usable_cores(), "-t", *_PROGRAMS)

    def features(self, model: Path) -> list[str]:
        """What the build reports. One without this machine's vectors would flatter halfbyte."""
        found = re.findall(r"(\w+) = 1 \|", run(*self.first_token_command(model), "--verbose"))
        needed = _FEATURES.get(open_device(1).instruction_set)
        if needed and needed not in found:
            sys.exit(f"llama.cpp was built without {needed}; delete {self._programs.parent}.")
        return list(dict.fromkeys(found))

    def time(self, model: Path, workloads: Sequence[Workload]) -> list[Timing]:
        return [self._time(model, workload) for workload in workloads]

    def _time(self, model: Path, workload: Workload) -> Timing:
        context = workload.streams * (workload.prompt_tokens + workload.decode_steps + 1)
        output = run(
            *(self._programs / "llama-batched-bench", "-m", model, "--output-format", "jsonl"),
            *("-t", self._threads, "-tb", self._threads, "-c", max(context, 512)),
            *(
                "-npl",
                workload.streams,
                "-npp",
                workload.prompt_tokens,
                "-ntg",
                workload.decode_steps,
            ),
        )
        result = re.search(r'\{"n_kv_max".*"t_pp": ([\d.]+).*"t_tg": ([\d.]+)', output)
        if not result:
            sys.exit(f"llama-batched-bench gave no result:\n{output[-3000:]}")
        return Timing(workload, float(result[1]), float(result[2]))

    def first_token_command(self, model: Path) -> list[object]:
        """Its quickest start: no warm-up run, and a small cache to clear."""
        program = self._programs / "llama-completion"
        quickly = ["--no-warmup", "-c", 512, "-no-cnv", "--fit", "off"]
        return [program, "-m", model, "-t", self._threads, "-p", "Hello", "-n", 1, *quickly]

    def quantized(self, hub_id: str, mix: str) -> Path:
        """The model, converted and quantized by llama.cpp's own tools."""
        path = self._folder / f"{hub_id.split('/')[1]}-{mix.lower()}.gguf"
        if not path.exists():
            source = snapshot_download(hub_id, allow_patterns=["*.json", "*.txt", "*.safetensors"])
            dense = path.with_suffix(".f16")
            run(sys.executable, self._source / "convert_hf_to_gguf.py", source, "--outfile", dense)
            run(self._programs / "llama-quantize", dense, path, mix)
            dense.unlink()
        return path
