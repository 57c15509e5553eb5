"""The user's chat template against this build's parser: a generated model recites what the template renders."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.features.server.checks import parser
from harness.features.server.template import variables_of
from harness.features.server.turns import ASKED, QUESTION, TOOLS, TURNS, Script, cue_of, scripts_of
from harness.llama_flags import OFF, TEMPLATE, VARIABLE, Flag, as_flag
from harness.models.gguf_file import Model, open_unhashed
from harness.models.reciter import Vocabulary, vocabulary_of, write_reciter
from harness.models.template import DEFAULT, TOOL_USE, TemplateError
from harness.parsers.server_answers import CHAT, RequestError, read_completion
from harness.processes.context import Context, Parts, Step
from harness.processes.server import serve
from harness.programs.endpoint import Endpoint
from harness.schema.build import SERVER
from harness.schema.parser import Recital, Recitals, Turn
from harness.schema.recipe import Recipe
from harness.schema.settings import RunSettings, ServerSettings

_FORMAT = Flag("--reasoning-format --think", "templates")
_REASONING = Flag("--reasoning -rea", "templates")
# Not --reasoning-budget, which cuts a thought short on purpose.
_WITH_A_VALUE = Flag(
    f"{_FORMAT.spellings} {_REASONING.spellings} --reasoning-effort --chat-template-kwargs", "templates"
)
_SWITCHES = Flag("--*skip-chat-parsing --*reasoning-preserve", "templates")
_JINJA = Flag("--jinja --no-jinja", "templates")
_CONTEXT = 32768


class NothingToTryError(Exception):
    pass


@dataclass(frozen=True)
class Play:
    """The scripts, one after another, as the tokens that the model loops through."""

    templates: Mapping[str, str]
    vocabulary: Vocabulary
    starts: Mapping[Script, int]
    loop: Sequence[int]

    def write(self, path: Path) -> None:
        write_reciter(path, self.vocabulary, self.loop, _CONTEXT, self.templates)


def try_parser(context: Context) -> Parts:
    with context.progress.step("Trying the chat template against this build's parser"):
        try:
            seen = _serve(context, play_for(context.model, context.recipe))
        except NothingToTryError as why:
            seen = Recitals(why_none=str(why))
    context.folder.write(parser.OBSERVED, seen)
    yield None


PARSER = Step((parser.NAME,), try_parser)


def play_for(model: Model, recipe: Recipe) -> Play:
    if why := recipe.server and recipe.server.why_unchecked(parser.NAME):
        raise NothingToTryError(why)
    templates, vocabulary = _templates(model, recipe), vocabulary_of(model.path, model.headers[0])
    variables = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos, **variables_of(recipe)}
    try:
        scripts = scripts_of(templates, variables)
    except TemplateError as error:
        raise NothingToTryError(f"Jinja cannot render the chat template: {error}") from None
    is_off = _REASONING.values(recipe.server_words, recipe.run.env)[-1:] in [[each] for each in OFF]
    if is_off or variables.get("enable_thinking") is False:
        scripts = [each for each in scripts if not TURNS[each.name].reasoning]
    if recipe.server and "tools" in recipe.server.unchecked:
        scripts = [each for each in scripts if not TURNS[each.name].calls]
    if not scripts:
        raise NothingToTryError("the chat template does not show what a model writes after its prompt")
    starts, loop = {}, list[int]()
    for script in scripts:
        starts[script] = len(loop)
        loop += vocabulary.encode(script.text + vocabulary.eos)
    return Play(templates, vocabulary, starts, loop)


def _templates(model: Model, recipe: Recipe) -> dict[str, str]:
    """Return the templates that the server applies. Whether they are the right ones is for `server.template`."""
    words, env = recipe.server_words, recipe.run.env
    switches = (as_flag(word) == "--jinja" and env.get(word) not in OFF for word in (*env, *words) if _JINJA.has(word))
    if not [True, *switches][-1]:
        raise NothingToTryError("the server parses nothing with --no-jinja")
    if not (given := TEMPLATE.values(words, env)):
        found = {key: text for key in (DEFAULT, TOOL_USE) if (text := model.headers[0].text(key))}
        if not found:
            raise NothingToTryError("the GGUF has no chat template")
        return {DEFAULT: next(iter(found.values())), **found}
    if "{" in given[-1]:
        return {DEFAULT: given[-1]}
    try:
        return {DEFAULT: Path("/", given[-1]).read_text(encoding="utf-8")}
    except (OSError, UnicodeError):
        raise NothingToTryError(f"the template {given[-1]} is built into llama.cpp, or cannot be read") from None


def _serve(context: Context, play: Play) -> Recitals:
    recipe = context.recipe
    formats = _FORMAT.values(recipe.server_words, recipe.run.env)
    context.flags_of(SERVER)
    with TemporaryDirectory(prefix="llama-harness-") as folder:
        play.write(path := Path(folder, "reciter.gguf"))
        with serve(context.with_recipe(_for_the_reciter(recipe), open_unhashed(path)), parser.OBSERVED) as live:
            try:
                live.await_health()
                recitals = tuple(recite(live.endpoint, play))
            except RequestError as error:
                return Recitals(error=str(error))
    why_none = None if recitals else "the server's prompt does not end as the chat template's does"
    return Recitals(recitals=recitals, reasoning_format=formats[-1] if formats else "auto", why_none=why_none)


def _for_the_reciter(recipe: Recipe) -> Recipe:
    """Keep the settings that concern the parser, and run on the CPU."""
    words, args = recipe.server_words, list[str]()
    for at, word in enumerate(words):
        args += words[at : at + 2] if _WITH_A_VALUE.has(word) else [word] if _SWITCHES.has(word) else []
    env = {
        name: value
        for name, value in recipe.run.env.items()
        if not name.startswith((VARIABLE, "LLAMA_API_KEY")) or _WITH_A_VALUE.has(name) or _SWITCHES.has(name)
    }
    own = RunSettings(context=_CONTEXT, threads=1, slots=1, timeout=recipe.run.timeout, emulate=recipe.run.emulate)
    run = own.model_copy(update={"args": tuple(args), "env": env})
    return recipe.model_copy(update={"backend": "cpu", "run": run, "server": ServerSettings()})


def recite(endpoint: Endpoint, play: Play) -> Iterator[Recital]:
    for name, turn in TURNS.items():
        if scripts := [each for each in play.starts if each.name == name]:
            tools = {"tools": TOOLS} if turn.calls else {}
            try:
                prompt = endpoint.field(str, "/apply-template", {"messages": [ASKED], **tools}, ["prompt"])
            except RequestError as error:
                yield Recital(name=name, is_streamed=False, said=scripts[0].text, meant=turn, error=str(error))
                continue
            for script in (each for each in scripts if each.cue == cue_of(prompt)):
                # Each letter is one token, so this many bring the model to the start of the script.
                filler = "x" * ((play.starts[script] - len(endpoint.tokenize(prompt, True))) % len(play.loop))
                body = {"messages": [{**ASKED, "content": filler + QUESTION}], "max_tokens": len(play.loop), **tools}
                yield from (_ask(endpoint, script, body, stream) for stream in (False, True))


def _ask(endpoint: Endpoint, script: Script, body: Mapping[str, object], stream: bool) -> Recital:
    meant, cue = TURNS[script.name], "".join(script.cue)
    asked = Recital(name=script.name, is_streamed=stream, said=script.text, meant=meant, cue=cue)
    try:
        answer = read_completion(endpoint.text(CHAT, {**body, "temperature": 0, "stream": stream}), stream)
    except RequestError as error:
        return asked.model_copy(update={"error": str(error)})
    return asked.model_copy(update={"parsed": Turn(content=answer.text, reasoning=answer.thinking, calls=answer.calls)})
