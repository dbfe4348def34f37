from tests.storage.emulator import emulator, storage

__all__ = ["emulator", "storage"]
