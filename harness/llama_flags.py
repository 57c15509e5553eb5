"""The flags of llama.cpp that the harness must understand. Any other flag is passed on, and never looked at."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise
from typing import Literal, NamedTuple

Effect = Literal[
    "places",  # chooses the devices, in a way that suits any model
    "moves tensors",
    "threads",
    "sizes",  # the context or its batches
    "tunes",
    "adds a model",
    "changes weights",
    "steers output",
    "templates",
    "secret",
    "reserved",  # for the harness
]


class Flag(NamedTuple):
    spellings: str
    """Today's comes first. A * stands for a family of flags."""
    effect: Effect
    setting: str | None = None
    """The key of a recipe's `run` section that takes the same value."""
    means: Mapping[str, object] = {}
    """The settings that it stands for when it has no value."""
    in_bench: str | None = None
    """How llama-bench takes it, where no setting does. Its values follow."""
    advice: str = ""
    """For a flag that is refused: by the harness if it is reserved, and otherwise by a newer llama.cpp."""
    reserved_advice: str = ""
    """For a reserved flag that a newer llama.cpp refuses."""

    @property
    def name(self) -> str:
        return self.spellings.partition(" ")[0]

    def has(self, word: str) -> bool:
        """Whether a word is this flag or its variable."""
        flag = as_flag(word)
        return flag.startswith("-") and any(fnmatchcase(flag, each) for each in self.spellings.split())

    def values(self, args: Sequence[str], env: Mapping[str, str] = {}) -> list[str]:
        """Return each value that it is given, in the order in which llama.cpp applies them."""
        return [value for word, value in (*env.items(), *pairwise((*args, ""))) if self.has(word)]


VARIABLE = "LLAMA_ARG_"
OFF = ("0", "false", "off", "disabled")


def _reserved(spellings: str, why: str) -> Flag:
    return Flag(spellings, "reserved", advice=why)


def _now(spellings: str, today: str, **means: object) -> Flag:
    return Flag(spellings, "tunes", means=means, advice=f"Newer builds spell it {today}.")


def _gone(spellings: str, effect: Effect, instead: str) -> Flag:
    return Flag(spellings, effect, advice=f"Newer builds have dropped it. {instead}.")


def _needs_value(name: str) -> str:
    return f"Newer builds need a value, as in `{name} on`: on, off or auto."


_WHOLE_LOG = "the harness needs the whole log"
_HASHED = "the model must be the one that was hashed; use `model`"
DEVICE = Flag("--device -dev", "places", "devices")
TENSOR_SPLIT = Flag("--tensor-split -ts", "places", "tensor_split")
OVERRIDE_TENSOR = Flag("--override-tensor -ot", "moves tensors", in_bench="-ot")
SPLIT_MODE = Flag("--split-mode -sm", "places", in_bench="--split-mode")
GPU_LAYERS = Flag("--n-gpu-layers -ngl --gpu-layers", "tunes", "gpu_layers")
FLASH_ATTENTION = Flag(
    "--flash-attn -fa",
    "tunes",
    "flash_attention",
    means={"flash_attention": "on"},
    advice=_needs_value("--flash-attn"),
)
LOAD_MODE = Flag("--load-mode -lm", "tunes", in_bench="--load-mode")
PROJECTOR = Flag("--mmproj -mm", "adds a model")
DRAFT = Flag("--model-draft -md --spec-draft-model", "adds a model")
ADAPTER = Flag("--lora --lora-scaled", "changes weights")
CONTROL_VECTOR = Flag("--control-vector --control-vector-scaled", "changes weights")
BACKEND_SAMPLING = Flag("--backend-sampling -bs", "tunes")
TEMPLATE = Flag("--chat-template --chat-template-file", "templates")
REPOSITORY = _reserved("--hf-repo -hf -hfr", _HASHED)
MODEL = _reserved("--model -m", _HASHED)
ROUTER = _reserved("--models-dir --models-preset", "a router goes in server.command")
HOST, PORT, PREFIX = (
    _reserved(each, "use server.host and server.port") for each in ("--host", "--port", "--api-prefix")
)

DOWNLOAD = _reserved(f"{REPOSITORY.spellings} --model-url -mu --hf-file -hff --docker-repo -dr", _HASHED)
# Groups in a deployed command line. They are no rows of the table.
KEPT_OUT = _reserved(
    "--host --port --reuse-port --ssl-* --connect --connect-code -lv -v --verbos* --log-* --no-log-*",
    "The server must be reached from this host alone, and log to the harness, not to the files of the real service.",
)
OTHER_DOWNLOADS = _reserved(
    "--spec-draft-hf -hfd -hfrd --hf-repo-draft --mmproj-url -mmu --embd-*-default --fim-* --gpt-oss-* --vision-*",
    _HASHED,
)
OF_THE_SERVICE = Flag("--api-key --api-key-file --api-prefix", "secret")

FLAGS = (
    Flag("--threads -t", "threads", "threads"),
    Flag("--threads-batch -tb", "tunes", "batch_threads"),
    Flag("--batch-size -b", "sizes", "batch"),
    Flag("--ubatch-size -ub", "tunes", "micro_batch"),
    Flag("--cache-type-k -ctk", "tunes", "cache_type_k"),
    Flag("--cache-type-v -ctv", "tunes", "cache_type_v"),
    Flag("--cpu-mask -C", "tunes", "cpu_mask"),
    Flag("--cpu-strict", "tunes", "cpu_strict"),
    Flag("--poll", "tunes", "poll"),
    DEVICE,
    TENSOR_SPLIT,
    Flag("--prio", "tunes", "priority"),
    Flag("--n-cpu-moe -ncmoe", "moves tensors", "cpu_moe"),
    Flag("--cpu-moe -cmoe", "moves tensors", means={"cpu_moe": "all"}),
    OVERRIDE_TENSOR,
    SPLIT_MODE,
    Flag("--main-gpu -mg", "places", in_bench="--main-gpu"),
    GPU_LAYERS,
    FLASH_ATTENTION,
    Flag("--ctx-size -c", "sizes", "context"),
    Flag("--parallel -np", "sizes", "slots"),
    Flag("--cont-batching -cb", "tunes", means={"continuous_batching": True}),
    Flag("--no-cont-batching -nocb", "tunes", means={"continuous_batching": False}),
    LOAD_MODE,
    Flag("--lazy-mode -lzm", "tunes", in_bench="--lazy-mode"),
    Flag("--numa", "tunes", in_bench="--numa"),
    Flag("--rpc", "tunes", in_bench="--rpc"),
    Flag("--no-kv-offload -nkvo", "tunes", in_bench="--no-kv-offload 1"),
    Flag("--no-repack -nr", "tunes", in_bench="--repack 0"),
    Flag("--no-op-offload", "tunes", in_bench="--no-op-offload 1"),
    Flag("--no-host", "tunes", in_bench="--no-host 1"),
    _now("--no-mmap", "`--load-mode none`. With --mlock, both are `--load-mode mlock`", mmap=False),
    _now("--mlock", "`--load-mode mmap+mlock`. With --no-mmap, both are `--load-mode mlock`", mlock=True),
    _now("--mmap", "`--load-mode mmap`"),
    _now("--direct-io -dio", "`--load-mode dio`"),
    _now("--no-direct-io -ndio", "`--load-mode auto`, which is the default"),
    Flag("--color -co", "tunes", advice=_needs_value("--color")),
    _now("--n-parallel", "`--parallel`"),
    _now("-mmp", "`--load-mode mmap`, or `--load-mode none`"),
    _gone("--defrag-thold -dt", "tunes", "Leave it out: the KV cache needs no defragmenting"),
    _gone("--checkpoint-every-n-tokens -cpent", "tunes", "The nearest is `--checkpoint-min-step`"),
    PROJECTOR,
    DRAFT,
    _gone("--draft-max --draft --draft-n", "adds a model", "Use `--spec-draft-n-max` or `--spec-ngram-mod-n-max`"),
    _gone("--draft-min --draft-n-min", "adds a model", "Use `--spec-draft-n-min` or `--spec-ngram-mod-n-min`"),
    _gone(
        "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits",
        "adds a model",
        "Each --spec-type has its own, such as `--spec-ngram-simple-size-n`",
    ),
    _gone("--ctx-size-draft -cd", "adds a model", "Leave it out: `--ctx-size` holds for the draft model too"),
    Flag("--spec* --draft* *-draft -hfd -hfrd", "adds a model"),
    ADAPTER,
    CONTROL_VECTOR,
    Flag("--lora-* --control-vector-*", "changes weights"),
    BACKEND_SAMPLING,
    Flag("--grammar --grammar-file --json-schema -j --json-schema-file -jf --logit-bias -l", "steers output"),
    TEMPLATE,
    Flag("--no-jinja", "templates"),
    Flag("--api-key --api-key-file", "secret"),
    MODEL,
    DOWNLOAD,
    _reserved("--server-base --shard --ple", _HASHED),
    ROUTER,
    HOST,
    PORT,
    PREFIX,
    _reserved("--reuse-port", HOST.advice),
    _reserved("--prompt -p --file -f --binary-file -bf", "use run.prompt"),
    _reserved("--verbosity -lv --log-verbosity --log-disable --log-file --log-jsonl --no-log-jsonl", _WHOLE_LOG),
    Flag("--log-colors", "reserved", advice=_WHOLE_LOG, reserved_advice=_needs_value("--log-colors")),
    _reserved(
        "--single-turn -st --no-conversation -no-cnv --output -o --output-file --simple-io --multiline-input -mli",
        "the harness drives llama-cli's terminal",
    ),
)


@lru_cache(maxsize=1024)
def flag_named(word: str) -> Flag | None:
    """Return the row of a flag, or of its variable."""
    return next((flag for flag in FLAGS if flag.has(word)), None)


def has_effect(word: str, *effects: Effect) -> bool:
    return (flag := flag_named(word)) is not None and flag.effect in effects


def as_flag(word: str) -> str:
    """llama.cpp reads underscores in flags as hyphens, and names a variable after its flag."""
    return (f"--{word.removeprefix(VARIABLE).lower()}" if word.startswith(VARIABLE) else word).replace("_", "-")


def default_in(entry: str) -> str | None:
    """Return the default that an entry of --help names."""
    found = re.search(r"default:\s*('[^']*'|[^\s,)]*)", entry)
    return found[1].strip("'") if found else None
