"""The user's chat template against this build's parser."""

from harness.features.run.prepare_model import PreparedModel
from harness.processes.context import Step
from harness.recipe.server_inputs import ServerInputs


def parser_steps(prepared: PreparedModel, inputs: ServerInputs) -> list[Step]:
    return []
