"""What a user does to a console on Windows. It is also the script that sends Ctrl-C."""

import ctypes
import subprocess
import sys

ITS_OWN = getattr(subprocess, "CREATE_NO_WINDOW", 0)  # gives a program a hidden console
_CTRL_C_EVENT = 0
_CTRL_CLOSE_EVENT = 2
_PROCESS_ALL_ACCESS = 0x1FFFFF


def press_ctrl_c(pid):
    """Every process on that one's console gets it. Only another on that console can send it."""
    command = [sys.executable, "-I", "-S", __file__, str(pid)]
    done = subprocess.run(command, input=b"", capture_output=True, creationflags=ITS_OWN)
    assert done.returncode == 0, done.stderr


def close(pid):
    """Tell one process that its console is closing, as Windows does: by a thread in CtrlRoutine.

    A hidden console has no window to close. Windows would also end the process after 5 s.
    """
    kernel = ctypes.WinDLL("kernelbase", use_last_error=True)
    kernel.OpenProcess.restype = ctypes.c_void_p
    process = ctypes.c_void_p(kernel.OpenProcess(_PROCESS_ALL_ACCESS, False, pid))
    event = ctypes.c_void_p(_CTRL_CLOSE_EVENT)
    if not kernel.CreateRemoteThread(process, None, 0, kernel.CtrlRoutine, event, 0, None):
        raise ctypes.WinError(ctypes.get_last_error())


if __name__ == "__main__":
    kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel.FreeConsole()
    if not kernel.AttachConsole(int(sys.argv[1])):
        raise ctypes.WinError(ctypes.get_last_error())
    kernel.SetConsoleCtrlHandler(None, True)
    if not kernel.GenerateConsoleCtrlEvent(_CTRL_C_EVENT, 0):
        raise ctypes.WinError(ctypes.get_last_error())
