"""Put keyrow tables in the place of a TorchRec model's collections."""

from keyrow.errors import MissingDependencyError

try:
    import torchrec  # noqa: F401
except (ImportError, OSError) as error:  # OSError: FBGEMM was built for another torch
    raise MissingDependencyError(
        "keyrow.integrations.torchrec needs TorchRec: install torchrec, and fbgemm-gpu or "
        f"fbgemm-gpu-cpu, in the releases that were made for your torch ({error})"
    ) from error

from keyrow.integrations.torchrec.converting import convert

__all__ = ["convert"]
