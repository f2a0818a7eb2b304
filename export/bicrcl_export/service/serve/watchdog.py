"""Notice when the process of one of Triton's Python steps dies, or the relay does.

Triton does not: it goes on reporting ready, while every request that reaches that process fails.
"""

import contextlib
import subprocess
import threading
from pathlib import Path

import psutil

from bicrcl.utils.progress import log
from bicrcl_export.service.serve.repository_manager import RepositoryManager

WATCH_SECONDS = 1


class Watchdog(threading.Thread):
    """Tells Triton to stop, which ends its readiness at once, and sets `tripped`."""

    def __init__(
        self,
        triton: subprocess.Popen[bytes],
        relay: subprocess.Popen[bytes],
        manager: RepositoryManager,
    ) -> None:
        super().__init__(daemon=True)
        self.triton, self.relay, self.manager = triton, relay, manager
        self.tripped, self._closed = False, threading.Event()
        self._seen = self._running()

    def run(self) -> None:
        while not self._closed.wait(WATCH_SECONDS) and self.triton.poll() is None:
            running, live = self._running(), self.manager.live
            # What is no longer in the repository was unloaded on purpose.
            self._seen = {instance for instance in self._seen | running if instance[0].exists()}
            gone = {folder.name for folder, _ in self._seen - running}
            dead = [step for step in gone if live and step.endswith(f"_v{live.number}")]
            if self.relay.poll() is not None:
                dead.append("the relay")
            if dead:
                log.warning("a process of %s has died, so Triton starts again", min(dead))
                self.tripped = True
                self.relay.terminate()
                self.triton.terminate()
                return

    def close(self) -> None:
        self._closed.set()
        self.join()

    def _running(self) -> set[tuple[Path, str]]:
        """Each instance that has a process: its step's folder, and its own name."""
        found = set()
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.triton.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):  # as from one that is dead but not reaped
                    if (words := child.cmdline()) and words[0].endswith("python_backend_stub"):
                        found |= _instances(words, self.manager.repository)
        return found


def _instances(arguments: list[str], repository: Path) -> set[tuple[Path, str]]:
    """One argument is a path inside the step's folder. The instance's name is last but one."""
    paths = [path for path in map(Path, arguments) if repository in path.parents]
    return {(repository / path.relative_to(repository).parts[0], arguments[-2]) for path in paths}
