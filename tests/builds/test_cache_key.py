from harness import load_recipe
from harness.builds.cached_build import _key
from harness.builds.toolchain import find_toolchain


def test_the_key_follows_the_content_of_a_toolchain_file_and_its_includes(tmp_path, monkeypatch):
    (toolchain := tmp_path / "tc.cmake").write_text("include(${CMAKE_CURRENT_LIST_DIR}/flags.cmake)")
    named = load_recipe("cpu", overrides=[f"build.options.CMAKE_TOOLCHAIN_FILE={toolchain}"])
    tools = find_toolchain(named)
    monkeypatch.setenv("CMAKE_TOOLCHAIN_FILE", str(toolchain))
    plain = load_recipe("cpu")
    for recipe, found in ((named, tools), (plain, find_toolchain(plain))):
        keys = []
        for flags in ("one", "two", "one"):
            (tmp_path / "flags.cmake").write_text(f"set(CMAKE_C_FLAGS_INIT -D{flags})")
            keys.append(_key(recipe, found, []))
        assert keys[0] == keys[2] != keys[1]
