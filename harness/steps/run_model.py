"""One model, run once by one build, observed and judged."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from harness.builds.binaries import Binaries
from harness.checks.placement.from_log import judge_placement
from harness.checks.process import Judgement, judge_run
from harness.models.gguf_file import Model
from harness.parsers.llama_log import IMITATION, read_facts
from harness.programs import llama_cli
from harness.programs.clean_environment import Sandbox
from harness.programs.flags.help import Flags
from harness.schema.build import CLI
from harness.schema.observation import Observation, TensorTable
from harness.schema.recipe import Recipe
from harness.schema.record import Run
from harness.system import environment, files, host, logfile


@dataclass(frozen=True)
class Rig:
    """What all trials of an attempt share."""

    binaries: Binaries
    flags: Flags
    box: Sandbox
    folder: Path
    timeout: int
    _asked: dict[str, Flags] = field(default_factory=dict)

    def flags_of(self, program: str) -> Flags:
        if program not in self._asked:
            log = self.folder / f"{program.removeprefix('llama-')}-help.log"
            self._asked[program] = llama_cli.ask_flags(self.binaries.program(program), self.box, log, self.timeout)
        return self._asked[program]

    def with_env(self, variables: Mapping[str, str]) -> "Rig":
        return replace(self, box=replace(self.box, env={**self.box.env, **variables}))

    @property
    def log_format(self) -> Literal["text", "json"]:
        return "json" if self.flags.logs_json else "text"


def run_trial(name: str, recipe: Recipe, model: Model, rig: Rig) -> tuple[Run, Judgement]:
    """The trial's files are NAME.log, NAME.observed.json and the like."""
    log, flags = rig.folder / f"{name}.log", rig.flags
    inputs = _named_files([*recipe.run.args, *recipe.run.env.values()])
    memory = host.usable_memory()
    answer = llama_cli.answer(rig.binaries.program(CLI), recipe, model.path, flags, rig.box, log)
    examined = answer.session.seen or llama_cli.Examined()
    seen = Observation(
        log_format=rig.log_format,
        status=answer.session.status,
        stopped_because=answer.session.stopped_because,
        reply=answer.reply.text,
        thinking=answer.reply.thinking,
        loaded=examined.loaded,
        driver=examined.driver,
        memory_bytes=memory,
        model_path=str(model.path),
        model_unchanged=model.is_unchanged(),
        table=tensor_table(model),
        imitates_log=not flags.logs_json and imitates_log(model),
    )
    facts = read_facts(logfile.from_file(log), seen.log_format)
    if (
        seen.status == 0
        and recipe.expected_offload != "none"
        and judge_placement(facts, seen.table).placement == "none"
    ):
        seen = _with_devices(seen, recipe, rig)
    files.write_text(log.with_suffix(".observed.json"), seen.model_dump_json(indent=1))
    judgement = judge_run(recipe, seen, facts, rig.binaries.build.files)
    run = Run(
        argv=answer.argv,
        env=environment.for_record(rig.box.env, recipe.run.env),
        removed_env=tuple(environment.hidden_inputs(recipe.run.env)),
        inputs=inputs,
        tokens=judgement.tokens,
        reply=seen.reply,
        thinking=seen.thinking,
        timings=facts.timings,
    )
    return run, judgement


def _named_files(values: Iterable[str]) -> dict[str, str]:
    """Adapters, draft models and the like shape the run too. llama.cpp takes them as `FILE:SCALE,FILE`."""
    words = {word for value in values for word in (value, *re.split("[,:]", value)) if word.startswith("/")}
    return {
        word: files.sha256(Path(word)) for word in sorted(words) if os.access(word, os.R_OK) and Path(word).is_file()
    }


def tensor_table(model: Model) -> TensorTable:
    blocks = model.headers[0].number(f"{model.identity.architecture}.block_count")
    sizes = {tensor.name: tensor.bytes for header in model.headers for tensor in header.tensors}
    return TensorTable(blocks=blocks or 0, sizes=sizes)


def has_experts(model: Model) -> bool:
    return any("_exps" in tensor.name for header in model.headers for tensor in header.tensors)


def imitates_log(model: Model) -> bool:
    # Prompts and replies are logged only after the load, when nothing more is read about it.
    return bool(IMITATION.search(str(model.path).encode(errors="replace"))) or model.header_matches(IMITATION)


def _with_devices(seen: Observation, recipe: Recipe, rig: Rig) -> Observation:
    """Nothing reached a device. Find out whether there was one."""
    program, log = rig.binaries.program(CLI), rig.folder / "devices.log"
    listed, skipped = llama_cli.list_devices(program, rig.box, log, {}), None
    if recipe.backend == "vulkan" and not listed:
        # No device and a software device alone both log "No devices found". Naming one tells them apart.
        skipped = llama_cli.list_devices(program, rig.box, log, {"GGML_VK_VISIBLE_DEVICES": "0"})
    return seen.model_copy(update={"listed_devices": listed, "skipped_devices": skipped or {}})
