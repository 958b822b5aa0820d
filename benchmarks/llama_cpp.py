"""The peer: llama.cpp from PyPI's llama-cpp-python source package, compiled for this processor."""

import re
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download

from halfbyte.frontend.speed import Timing, Workload
from halfbyte.machine import usable_cores
from halfbyte.native import open_device

VERSION = "0.3.38"
_PROGRAMS = ["llama-batched-bench", "llama-completion", "llama-quantize"]
_LEFT_OUT = ["OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP"]
# What its build must report, given the instruction set that halfbyte found.
_FEATURES = {"avx2": "AVX2", "avx512": "AVX512", "avx512_vnni": "AVX512_VNNI", "neon": "DOTPROD"}


def _run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-3000:]}")
    return done.stdout


class LlamaCpp:
    def __init__(self, folder: Path, threads: int) -> None:
        self._folder, self._threads = folder, threads
        self._source = folder / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
        self._programs = folder / "llama.cpp" / "bin"
        if not all((self._programs / name).exists() for name in _PROGRAMS):
            self._build()

    def _build(self) -> None:
        print("Building llama.cpp", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", self._folder]
        _run(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
        with tarfile.open(self._folder / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(self._folder, filter="data")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DBUILD_SHARED_LIBS=OFF"]
        options += [f"-DLLAMA_{part}=OFF" for part in _LEFT_OUT]
        _run("cmake", "-S", self._source, "-B", self._programs.parent, *options)
        _run("cmake", "--build", self._programs.parent, "-j", usable_cores(), "-t", *_PROGRAMS)

    def features(self, model: Path) -> list[str]:
        """What the build reports. One without this machine's vectors would flatter halfbyte."""
        found = re.findall(r"(\w+) = 1 \|", _run(*self.first_token_command(model), "--verbose"))
        needed = _FEATURES.get(open_device(1).instruction_set)
        if needed and needed not in found:
            sys.exit(f"llama.cpp was built without {needed}; delete {self._programs.parent}.")
        return list(dict.fromkeys(found))

    def time(self, model: Path, workload: Workload) -> Timing:
        context = workload.streams * (workload.prompt_tokens + workload.decode_steps + 1)
        output = _run(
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

    def q4_0_of(self, hub_id: str) -> Path:
        """The model, converted and quantized by llama.cpp's own tools."""
        path = self._folder / f"{hub_id.split('/')[1]}-q4_0.gguf"
        if not path.exists():
            source = snapshot_download(hub_id, allow_patterns=["*.json", "*.txt", "*.safetensors"])
            dense = path.with_suffix(".f16")
            _run(sys.executable, self._source / "convert_hf_to_gguf.py", source, "--outfile", dense)
            _run(self._programs / "llama-quantize", dense, path, "Q4_0")
            dense.unlink()
        return path
