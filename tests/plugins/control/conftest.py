from tests.kernel.rig import anyio_backend

__all__ = ["anyio_backend"]
