"""Builds the compiled parts. All other metadata is in pyproject.toml."""

import os
import platform
import shutil
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError, LinkError

KERNELS = Path("lmkit/kernels/csrc")
# No -march flag anywhere: wider vectors are chosen at run time, so a wheel runs on any CPU.
FLAGS = ["-O3", "-g0"]


def extensions() -> list[Extension]:
    found = []
    for source in sorted(Path("lmkit").rglob("*.pyx")):
        module = Extension(".".join(source.with_suffix("").parts), [str(source)], extra_compile_args=[*FLAGS])
        if source.parent == KERNELS.parent:
            wide = ["avx2", "avx512"] if platform.machine().lower() in ("x86_64", "amd64") else []
            module.sources += [str(KERNELS / f"{name}.c") for name in ["dispatch", "baseline", *wide]]
            module.depends = [str(header) for header in KERNELS.glob("*.h")]
            module.include_dirs = [str(KERNELS)]
            module.extra_compile_args += ["-ffp-contract=fast", "-fno-math-errno"]
        found.append(module)
    directives = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}
    return cythonize(found, build_dir="build/cython", compiler_directives=directives)


class BuildWithOpenMP(build_ext):
    """Threads the kernels where the compiler has OpenMP; Apple's clang does not."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def build_extensions(self) -> None:
        if self.has_openmp():
            for module in self.extensions:
                if str(KERNELS) in module.include_dirs:
                    module.extra_compile_args.append("-fopenmp")
                    module.extra_link_args.append("-fopenmp")
        else:
            self.warn("the compiler has no OpenMP, so lmkit's own CPU kernels will use one thread")
        super().build_extensions()

    def has_openmp(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint main(void) { return !omp_get_max_threads(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_executable(objects, "probe", folder, extra_postargs=["-fopenmp"])
            except (CompileError, LinkError):
                return False
        return True


class BuildWithExamples(build_py):
    """Puts the bundled plugins and the recipes inside the package, where `lmkit.bundled` finds them."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            target = Path(self.build_lib, "lmkit", "examples")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("examples", target, ignore=shutil.ignore_patterns("__pycache__"))


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildWithOpenMP, "build_py": BuildWithExamples})
