from tests.support.programs import run_script


def test_importing_the_package_loads_neither_the_runtime_nor_a_dependency(tmp_path):
    program = """
        import sys, obsray
        print(sorted({"asyncio", "ctypes", "msgspec", "obsray.api", "obsray.runtime", "socket"} & set(sys.modules)))
    """
    assert run_script(program, tmp_path).stdout.strip() == "[]"
