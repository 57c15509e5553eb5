"""Intel's oneAPI."""

from collections.abc import Mapping

from harness.toolkits.base import Commands, Setup, Toolkit


class Sycl(Toolkit):
    def set_up(self, commands: Commands, env: Mapping[str, str]) -> Setup:
        return Setup(options={f"CMAKE_{language}_COMPILER": command[0] for language, command in commands.items()})
