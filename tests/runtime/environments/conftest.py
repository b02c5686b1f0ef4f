import pytest

from obsray.runtime.environments.builder import Builder


class KeyValue(dict):
    def put(self, key, value):
        self[key] = value

    def exists(self, key):
        return key in self

    def delete(self, key):
        self.pop(key, None)


@pytest.fixture
def kv():
    return KeyValue()


@pytest.fixture
def builder(tmp_path, kv):
    made = Builder(tmp_path / "node", kv)
    yield made
    made.close()
