from tests.support.emulator import emulator, storage

__all__ = ["emulator", "storage"]
