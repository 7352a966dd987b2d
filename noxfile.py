"""`uv run nox` runs every check that needs no GPU. Sessions use the workspace's environment."""

from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
WITHOUT_VLLM = ["tq-core", "tq-kernels", "tq-cache", "tq-eval"]


TOOLS = str(Path(__file__).parent / "tools")
KERNEL_TESTS = "packages/tq-kernels"
PTX_SAMPLE = (
    "(bfloat16 and not head) or (decode_equals and (3-bit-head-128 or latent-3-bit)) "
    "or speculative_tokens or share_one_plan or lookups"
)
"""The kernel tests that run on architectures other than sm_90 too."""


def pytest(session: nox.Session, *arguments: str, workers: int = 2, **env: str) -> None:
    # Idle OpenMP threads spin by default, which starves the other pytest workers.
    env = {**LOOPBACK, "OMP_WAIT_POLICY": "passive", **env}
    parallel = f"--numprocesses={workers}", "--dist=worksteal"
    session.run("pytest", *parallel, *arguments, *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and the direction of imports between the packages."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")
    session.run("pytest", "--quiet", "tests/test_test_imports.py")


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy on the source."""
    session.run("mypy")


@nox.session
@nox.parametrize("package", WITHOUT_VLLM, ids=WITHOUT_VLLM)
def tests(session: nox.Session, package: str) -> None:
    """One package's tests, less those of the Triton kernels."""
    pytest(session, f"packages/{package}", "-m", "not triton")


@nox.session(name="tests-ptx")
def tests_ptx(session: nox.Session) -> None:
    """The kernel tests on the PTX that Triton emits, and the tests of the emulator itself."""
    own_tests = "tools/tests", "--ignore=tools/tests/cuda_path"
    pytest(session, *own_tests, OMP_NUM_THREADS="1")
    pytest(session, KERNEL_TESTS, "-m", "triton", OMP_NUM_THREADS="1")
    for arch in "80", "120":
        sample = "-m", "triton", "-k", PTX_SAMPLE
        pytest(session, KERNEL_TESTS, *sample, TQ_TEST_ARCH=arch, OMP_NUM_THREADS="1")


@nox.session(name="kernel-budget")
def kernel_budget(session: nox.Session) -> None:
    """Compile the Triton kernels for real GPUs, and hold the whole step to its budgets."""
    session.run("python", "-m", "kernel_budget", *session.posargs, env={"PYTHONPATH": TOOLS})


@nox.session(name="kernel-budget-triton-3.6")
def kernel_budget_oldest(session: nox.Session) -> None:
    """The same with the oldest supported Triton, laid over the workspace's."""
    folder = str(session.cache_dir.resolve() / "triton-3.6")
    session.run(
        "uv", "pip", "install", "--no-config", "--no-deps", "--target", folder, "triton==3.6.0"
    )
    command = "python", "-m", "kernel_budget", "--arch", "90", "--no-estimates", *session.posargs
    session.run(*command, env={"PYTHONPATH": f"{folder}:{TOOLS}"})


@nox.session(name="tests-vllm")
def tests_vllm(session: nox.Session) -> None:
    """The real vLLM engine and server, on the CPU."""
    pytest(session, "packages/tq-vllm", "packages/tq-eval/vllm_tests", TQ_VLLM_CPU="1")


@nox.session(name="tests-cuda-path")
def tests_cuda_path(session: nox.Session) -> None:
    """vLLM's CUDA platform, worker and graphs on the CPU, with the compiled kernels."""
    # The tests of a class share an engine, so they stay on one worker.
    pytest(session, "tools/tests/cuda_path", "--dist=loadscope", OMP_NUM_THREADS="1")


@nox.session(name="rehearse-gpu", default=False)
def rehearse_gpu(session: nox.Session) -> None:
    """The same with a real model, held to transformers and to the CPU path."""
    env = {**LOOPBACK, "PYTHONPATH": TOOLS}
    session.run("python", "-m", "cuda_path.rehearse", *session.posargs, env=env)


@nox.session
def wheels(session: nox.Session) -> None:
    """Build the packages, and check that they are ready to publish."""
    session.run("pytest", "tests/test_install.py::test_contents", *session.posargs)


@nox.session(default=False)
def install(session: nox.Session) -> None:
    """Install them with pip and uv in clean environments, and use them. Downloads several GB."""
    session.run("pytest", "tests/test_install.py", *session.posargs, env=LOOPBACK)


@nox.session(name="tests-gpu", default=False)
def tests_gpu(session: nox.Session) -> None:
    """The kernels, the transformers cache and vLLM on a real GPU. Fails if there is none."""
    missing = "tests-gpu needs an NVIDIA GPU, and PyTorch sees none. `nox` runs the other checks."
    session.run(
        "python", "-c", f"import sys, torch; torch.cuda.is_available() or sys.exit({missing!r})"
    )
    for package, workers in ("tq-kernels", 8), ("tq-cache", 8), ("tq-vllm", 0):
        pytest(session, f"packages/{package}", workers=workers, TQ_TEST_GPU="1")
    pytest(session, "packages/tq-eval/vllm_tests", workers=0, TQ_TEST_GPU="1")
