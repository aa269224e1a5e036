"""`opconform backends`."""

from __future__ import annotations


def backends() -> None:
    """Say what can run here, and why the others cannot."""
    from opconform.backends.names import known_backends
    from opconform.engine.resolve import resolve_backends
    from opconform.engine.settings import CheckSettings
    from opconform.engine.supervision import try_backend
    from opconform.errors import BackendUnavailable
    from opconform.reports.text import printable

    settings = CheckSettings()
    try:
        meaning = f"means {resolve_backends('auto', settings)[0][0]} here"
    except BackendUnavailable as error:
        meaning = f"unavailable: {error}"
    print(printable(f"{'auto':<13}{meaning}"))
    for name in known_backends():
        try:
            status = f"available: {try_backend(name, settings).device}"
        except BackendUnavailable as error:
            status = str(error).removeprefix(f"backend {name} ").removeprefix("is ")
        print(printable(f"{name:<12} {status}"), flush=True)
    print(f"{'FILE.py':<13}your own kernels: functions named after operators")
