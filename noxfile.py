"""`uv run nox` runs every check that needs no GPU. Sessions use the workspace's environment."""

import nox

nox.options.default_venv_backend = "none"

LOOPBACK = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
WITHOUT_VLLM = ["tq-core", "tq-kernels", "tq-cache", "tq-eval"]


def pytest(session: nox.Session, package: str, workers: int = 2, **env: str) -> None:
    # Idle OpenMP threads spin by default, which starves the other pytest workers.
    env = {**LOOPBACK, "OMP_WAIT_POLICY": "passive", **env}
    parallel = f"--numprocesses={workers}", "--dist=worksteal"
    session.run("pytest", *parallel, f"packages/{package}", *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and the direction of imports between the packages."""
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy on the source."""
    session.run("mypy")


@nox.session
@nox.parametrize("package", WITHOUT_VLLM, ids=WITHOUT_VLLM)
def tests(session: nox.Session, package: str) -> None:
    """One package's tests, with Triton kernels in the interpreter."""
    pytest(session, package)


@nox.session(name="kernel-budget")
def kernel_budget(session: nox.Session) -> None:
    """Compile the Triton kernels for real GPUs, and hold them to their instruction budgets."""
    session.run("python", "-m", "tq_kernels.gpu.budget", *session.posargs)


@nox.session(name="kernel-budget-triton-3.6")
def kernel_budget_oldest(session: nox.Session) -> None:
    """The same with the oldest supported Triton, laid over the workspace's."""
    folder = str(session.cache_dir.resolve() / "triton-3.6")
    session.run(
        "uv", "pip", "install", "--no-config", "--no-deps", "--target", folder, "triton==3.6.0"
    )
    command = "python", "-m", "tq_kernels.gpu.budget", "--arch", "90", *session.posargs
    session.run(*command, env={"PYTHONPATH": folder})


@nox.session(name="tests-vllm")
def tests_vllm(session: nox.Session) -> None:
    """The real vLLM engine and server, on the CPU."""
    pytest(session, "tq-vllm", TQ_VLLM_CPU="1")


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
        pytest(session, package, workers, TQ_TEST_GPU="1")
