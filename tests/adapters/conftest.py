"""These tests run in an environment of their own, which `make test-adapters` builds."""

import socket
import sys

import pytest

_attempts = []


def _refuse_the_network(event, arguments):
    """No framework may reach a provider, fetch a tokenizer or send telemetry, even if it hides the error."""
    connects = event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX
    if connects or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        _attempts.append(arguments)
        raise PermissionError("The adapters' tests use no network.")


sys.addaudithook(_refuse_the_network)


def pytest_configure(config):
    for marker in "benchmark", "vcr":
        config.addinivalue_line("markers", f"{marker}: on langchain-tests' other suites, which are not run")


@pytest.fixture(autouse=True)
def offline(sandbox_home):
    yield
    attempts, _attempts[:] = _attempts[:], []
    assert not attempts


@pytest.fixture(autouse=True)
def expected_failure(request):
    """A module lists, with its reason, each test of a framework's suite that is meant to fail."""
    if reason := getattr(request.module, "EXPECTED_FAILURES", {}).get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=request.module.FAILS_WITH))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A suite skips the rules that a backend does not offer. We offer all, so a skip is a failure."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"
