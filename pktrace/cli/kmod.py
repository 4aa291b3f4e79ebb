"""`pktrace kmod build|load|unload|status`: the global trampoline module."""

from __future__ import annotations

import argparse
import ctypes
import errno
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pktrace import abi
from pktrace.errors import CannotTrace, UsageError
from pktrace.kernel import host, trampoline

NAME = "pktrace"
SYSFS = Path("/sys/module", NAME)
SYSTEM_BUILDS = Path("/var/lib/pktrace/kmod")
OLDEST_KERNEL, NEWEST_KERNEL = (6, 1), (6, 12)

_SYS_DELETE_MODULE, _SYS_FINIT_MODULE = 176, 313  # on x86-64
_SOURCE_PATTERNS = ("Kbuild", "*.[chS]")
_SIGN_IT = (
    "the kernel takes only signed modules, as it does under Secure Boot. Install the module through DKMS, "
    "which signs it (`sudo dkms add $(pktrace kmod source) && sudo dkms install "
    f"{NAME}/{trampoline.VERSION}`), and enrol DKMS's key with `mokutil --import`: it is "
    "/var/lib/dkms/mok.pub, or on Ubuntu /var/lib/shim-signed/mok/MOK.der. "
    "Or trace without the module: pktrace then chooses the best other back end by itself."
)
_REBUILD_IT = "Run `sudo pktrace kmod build`, and load what that makes."
_NEEDS_PRIVILEGE = "that needs CAP_SYS_MODULE and kernel.modules_disabled=0. Run this with sudo, on the host."


def main(options: argparse.Namespace) -> int:
    if options.action == "build":
        module = build(options.headers or _running_headers(), options.output)
        print(module)
        argument = "" if module == _system_build() else f" {shlex.quote(str(module))}"
        _print_status(f"Built. To load it: sudo pktrace kmod load{argument}")
    elif options.action == "load":
        load(options.file)
    elif options.action == "unload":
        unload()
    elif options.action == "source":
        print(source_folder())
    else:
        return show_status()
    return 0


def source_folder() -> Path:
    package = Path(__file__).resolve().parent.parent
    for folder in (package / "kmod_source", package.parent / "kmod"):  # a wheel; a checkout
        if (folder / "Kbuild").is_file():
            return folder
    raise CannotTrace("The module's source is missing from this installation. Install pktrace again.")


def build(headers: Path, output: Path | None) -> Path:
    release = _release_of(headers)
    _require_supported(release)
    if not (make := host.find_tool("make")):
        raise CannotTrace("The module cannot be built without make. Run `sudo apt install make gcc`.")
    module = (output or _default_output(release)).absolute() / f"{NAME}.ko"
    try:
        module.parent.mkdir(parents=True, exist_ok=True)
        # kbuild writes beside the source, which may be read-only, and cannot take a path with a space.
        with tempfile.TemporaryDirectory(prefix="pktrace-kmod-") as folder:
            _compile(make, headers, Path(folder))
            partial = module.with_suffix(".partial")
            shutil.copyfile(Path(folder, module.name), partial)
            partial.replace(module)
    except OSError as error:
        raise UsageError(
            f"Cannot write {module}: {error.strerror}. Choose another folder with --output."
        ) from None
    return module


def _compile(make: str, headers: Path, folder: Path) -> None:
    for pattern in _SOURCE_PATTERNS:
        for source in source_folder().glob(pattern):
            shutil.copyfile(source, folder / source.name)
    jobs = len(os.sched_getaffinity(0))
    command = [make, "-s", f"-j{jobs}", "-C", str(headers), f"M={folder}", "modules"]
    # Nothing reads the module's own BTF, and making it needs pahole.
    command.append("CONFIG_DEBUG_INFO_BTF_MODULES=")
    made = _run_tool(command)
    sys.stderr.write(made.stdout)
    if made.returncode:
        raise CannotTrace(
            "The module did not compile: the messages above say why. "
            "It needs the compiler that built the kernel, which /proc/version names."
        )


def _running_headers() -> Path:
    return Path("/lib/modules", os.uname().release, "build")


def _release_of(headers: Path) -> str:
    definition = host.read_text(f"{headers}/include/generated/utsrelease.h")
    if match := re.search(r'UTS_RELEASE "([\w.+~-]+)"', definition, re.ASCII):
        return match[1]
    if headers != _running_headers():
        raise UsageError(
            f"{headers} has no kernel headers. Give --headers a folder such as /lib/modules/RELEASE/build."
        )
    release = os.uname().release
    _require_supported(release)
    raise CannotTrace(
        f"The module cannot be built, because the headers of Linux {release} are missing. "
        f"Run `sudo apt install linux-headers-{release}` (on Fedora: `dnf install kernel-devel-{release}`)."
    )


def _require_supported(release: str) -> None:
    series = tuple(map(int, re.findall(r"\d+", release)[:2]))
    machine = os.uname().machine
    if machine != "x86_64" or not OLDEST_KERNEL <= series <= NEWEST_KERNEL:
        raise CannotTrace(
            f"The module is for Linux 6.1 to 6.12 on x86_64, not for {release} on {machine}. "
            "pktrace works without it: `pktrace doctor` shows the other back ends."
        )


def _default_output(release: str) -> Path:
    if os.geteuid() == 0:
        return SYSTEM_BUILDS / release
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pktrace/kmod", release)


def _system_build() -> Path:
    """Never a user's cache: root must not load, unasked, what someone else could have written."""
    return SYSTEM_BUILDS / os.uname().release / f"{NAME}.ko"


def load(module: Path | None) -> None:
    _require_supported(os.uname().release)
    if _loaded_version() is not None:
        _require_current_loaded()
        _print_status("The module is loaded already.")
        return
    if module or _system_build().exists():
        _insert(module or _system_build())
    else:
        _load_installed()
        _require_current_loaded()
    _print_status("Loaded. pktrace uses it until `pktrace kmod unload` or the next boot.")


def _insert(module: Path) -> None:
    try:
        file = module.open("rb")
    except OSError as error:
        raise UsageError(f"Cannot read {module}: {error.strerror}. {_REBUILD_IT}") from None
    with file:
        _check_module_file(module, file.read(64 << 20))
        file.seek(0)
        failure = _system_call(_SYS_FINIT_MODULE, file.fileno(), b"", 0)
    if failure:
        raise CannotTrace(f"The module cannot be loaded: {_explain_refusal(failure)}")


def _check_module_file(module: Path, content: bytes) -> None:
    def field(name: bytes) -> str:
        match = re.search(rb"\0%b=([\w.+~-]+)" % name, content)
        return match[1].decode() if match else ""

    if not content.startswith(b"\x7fELF") or field(b"name") != NAME:
        raise UsageError(f"{module} is not pktrace's module. {_REBUILD_IT}")
    if field(b"version") != str(trampoline.VERSION):
        raise CannotTrace(
            f"{module} is of version {field(b'version')}, and this pktrace needs {trampoline.VERSION}. "
            f"{_REBUILD_IT}"
        )
    if field(b"vermagic") != os.uname().release:
        raise CannotTrace(
            f"{module} was built for Linux {field(b'vermagic')}, and this is {os.uname().release}. "
            f"{_REBUILD_IT}"
        )


def _explain_refusal(failure: int) -> str:
    locked_down = "[none]" not in (host.read_text(host.LOCKDOWN) or "[none]")
    if failure in (errno.EKEYREJECTED, errno.ENOKEY) or (
        failure == errno.EPERM and locked_down and os.geteuid() == 0
    ):
        return _SIGN_IT
    if failure == errno.EPERM:
        return _NEEDS_PRIVILEGE
    return f"{os.strerror(failure)}. `dmesg` may say more. {_REBUILD_IT}"


def _load_installed() -> None:
    """Loads the module from /lib/modules, where DKMS puts it, perhaps compressed."""
    modprobe = host.find_tool("modprobe")
    if not modprobe or _run_tool([modprobe, "--dry-run", "--quiet", NAME]).returncode:
        raise CannotTrace(
            f"The module is not built for Linux {os.uname().release}. Run `sudo pktrace kmod build` first."
        )
    probed = _run_tool([modprobe, NAME])
    if probed.returncode:
        known = (errno.EKEYREJECTED, errno.ENOKEY, errno.EPERM)
        failure = next((number for number in known if os.strerror(number) in probed.stdout), None)
        why = _explain_refusal(failure) if failure else f"{probed.stdout.strip()}. {_REBUILD_IT}"
        raise CannotTrace(f"The module cannot be loaded: {why}")


def unload() -> None:
    if _loaded_version() is None:
        _print_status("The module is not loaded.")
        return
    failure = _system_call(_SYS_DELETE_MODULE, NAME.encode(), os.O_NONBLOCK)
    if failure == errno.EWOULDBLOCK:
        raise CannotTrace(
            f"The module is in use. Stop the traces (`sudo fuser -v {trampoline.DEVICE}` lists them). "
            "If there is none, a task still sleeps in a function whose exit was traced: "
            "try again after it has woken."
        )
    if failure:
        why = _NEEDS_PRIVILEGE if failure == errno.EPERM else f"{os.strerror(failure)}. See `dmesg`."
        raise CannotTrace(f"The module cannot be unloaded: {why}")
    _print_status("Unloaded.")


def show_status() -> int:
    version = _loaded_version()
    if version is None:
        print("not loaded")
        _require_supported(os.uname().release)
        build_first = "" if _system_build().exists() else "sudo pktrace kmod build && "
        _print_status(f"To use it: {build_first}sudo pktrace kmod load")
        return CannotTrace.exit_code
    print(f"loaded, version {version}")
    _require_current_loaded()
    if os.access(trampoline.DEVICE, os.R_OK):
        status = trampoline.status()
        print(f"tracers: {status.tracers} of {abi.MODULE_MAX_TRACERS}")
        print(f"functions: {status.functions}")
    return 0


def _loaded_version() -> str | None:
    return (host.read_text(f"{SYSFS}/version").strip() or "unknown") if SYSFS.exists() else None


def _require_current_loaded() -> None:
    if _loaded_version() != str(trampoline.VERSION):
        raise CannotTrace(
            f"The loaded module is of version {_loaded_version()}, and this pktrace needs "
            f"{trampoline.VERSION}. "
            "As root, run `pktrace kmod unload && pktrace kmod build && pktrace kmod load`."
        )


def _system_call(number: int, *arguments: int | bytes) -> int:
    """Returns the error number, or 0. insmod and rmmod would give only a sentence."""
    libc = ctypes.CDLL(None, use_errno=True)
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in (number, *arguments)]
    return ctypes.get_errno() if libc.syscall(*words) else 0


def _run_tool(command: list[str]) -> subprocess.CompletedProcess[str]:
    """The result's `stdout` has stderr too, in English, so that errors can be recognised."""
    env = {**os.environ, "PATH": host.tool_path(), "LC_ALL": "C"}
    env.pop("MODPROBE_OPTIONS", None)  # it could name another folder of modules
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=env
    )


def _print_status(message: str) -> None:
    print(message, file=sys.stderr)
