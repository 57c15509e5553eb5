"""How shells, wrappers, supervisors and CI runners report a death by signal, and the errors that name no cause."""

from harness.parsers.failure_rule import crash, model_compatibility, model_file, output, timeout, usage
from harness.parsers.rules.memory import ROOM_ON_THE_HOST
from harness.schema.results import Reason

_REPORT = "{update}. If it still happens, report it with the log."
_VERBOSE = "Read the lines before this one. If there are none, run again with {verbose}."
# A shell gives 128 plus the signal's number as the exit status, and Python and Node give minus that number.
_STATUS = (
    r"(?i:(?:exit(?:ed)?(?: with)?(?: exit)?[ _]?(?:code|status)|return[ _]?code|with (?:code|status)|exited with"
    r"|sent code)[\s:='\x22(\[]+|Exited \(|code=exited, status=|\[[^\[\]]*\] Error |\brc=|\bExit )"
)
_SIGNAL = r"(?i:signal(?: number)?[\s:=(\[#]+)"


def death_by(numbers: tuple[int, ...], names: str) -> str:
    """Return a pattern for the usual ways to name these signals."""
    own, in_a_shell = ("|".join(str(base + number) for number in numbers) for base in (0, 128))
    return rf"{_STATUS}(?:{in_a_shell}|-(?:{own}))\b\)?|{_SIGNAL}(?:{own})\b|\bSIG(?:{names})\b|status=\d+/(?:{names})"


NOT_A_DEATH = (
    r"(?i:\b(?:handlers?(?: for| of| on)?|sending|ignor(?:e[ds]?|ing))(?: signal)?[ :]+(?:SIG[A-Z]|\d)"
    r"|\b(?:SIG[A-Z]+|signal \d+) (?:handler|ignored))|(?:^|\+ )trap |\b(?:[Aa]|[Tt]he) segmentation fault [a-z]"
    r"|level=DEBUG .*signal: killed"  # Ollama unloads a model by killing its runner
    r"|Killing process \d+ .* with signal SIGKILL"  # systemd clears what is left. A main process gets its own line
)
"""A line that only names a signal. The words must stand beside the name, since a shell echoes the whole command."""

_ZSH = r"(?:zsh:|\[\d+\] +[+-]? *\d+) "
_OTHER_SIGNALS = "HUP|QUIT|PIPE|ALRM|USR[12]|XFSZ"


def _shell_says(words: str) -> str:
    """Return a pattern for a shell's word after a process id, alone in a CSV field, or at the end of a cut reply."""
    return rf"line \d+: +\d+ (?:{words}) |[,;\t](?:{words})[,;\t]|(?m:[a-z](?:{words})(?:\r?$|\\[rn]))"


CRASHES = (
    crash(
        r"pre-allocated tensor \((\S+\) in a buffer \(\S+)\) that cannot run the operation \(NONE\)",
        "a context needs the tensor ({}), and was not given that device",
        "A draft model shares the main model's output tensor: add that tensor's device to -devd, or drop -devd. "
        "Without a draft model, check -dev and -ot.",
    ),
    crash(
        r"(pre-allocated tensor \(.* that cannot run the operation \(\w+\))|(op not supported \S+ \(\w+\))"
        r"|error: (unsupported op '\w+')|(unsupported type combination \(\w+ to \w+\))",
        "the device has no kernel for an operation: {}",
        "Use the default KV cache types and no tensor overrides, or another quantization. {update} if it persists.",
    ),
    crash(
        r"(GGML_ASSERT\(.*buffer pointer must be aligned.*)",
        "a backend gave llama.cpp a host buffer that is not aligned: {}",
        "This is a bug in the backend's pinned memory. {update}. A much smaller context ({context}) may get past it.",
    ),
    usage(
        r"(encoder requires n_ubatch >= n_tokens|non-causal attention requires n_ubatch >= n_tokens"
        r"|the encoder reads the batch in one pass)",
        "the input does not fit in one micro-batch: {}",
        "Raise the micro-batch ({micro_batch}) to the length of the longest input or image.",
    ),
    output(
        r"(Unexpected empty grammar stack after accepting piece)",
        "the model chose a token that the request's grammar does not allow: {}",
        "With tools, the chat template may not fit the model: use the model's own, with --jinja. {update} if it "
        "persists.",
    ),
    output(
        r"(negative standard deviation of log\(prob\)|\[\d+\]-?nan,)",
        "the perplexity cannot be computed: {}",
        "Run it on the CPU. If it works there, the backend computes wrongly; if not, the model's file is damaged.",
    ),
    usage(
        r"(you need at least \d+ tokens to evaluate)",
        "the text is too short for a perplexity: {}",
        "Give a text that fills the context twice, or use a smaller context ({context}).",
    ),
    model_compatibility(
        r"(llama_encode must be called first)",
        "this program cannot run a model with an encoder and a decoder: {}",
        "Run it with llama-completion. llama-server, llama-cli and llama-bench never call the encoder.",
    ),
    crash(
        r"(GGML_ASSERT(?:\(.*\) failed|: \S).*|Assertion (?:\W.* failed|failed: .*\.[chm].*)"
        r"|what\(\): .*|terminate called.*|libc\+\+abi\S*: terminating.*)",
        "llama.cpp crashed: {}",
        _REPORT,
    ),
    # GGML_ABORT prints `file:line: message`. So do Mesa's drivers, and compilers where they know no column.
    crash(
        r"([\w-]+\.(?:c|cpp|cuh?|h|hpp|m):\d+: \S.*)",
        "llama.cpp aborted at {}",
        _REPORT,
        unless=r"MESA|FINISHME|\(VK_ERROR_|\d: (?:[Ww]arning|note|remark|required (?:from|by)|In )",
    ),
    crash(
        r"([Ss]egmentation (?:fault\b|violation)|segfault at \w+|(?:Abort trap|Bus error|BPT trap): \d+"
        rf"|{_ZSH}(?:abort|IOT instruction|bus error|trace trap|floating point exception)|{_shell_says('Aborted')}"
        r"|access violation \w+|code=dumped, status=\S+|result '(?:signal|core-dump)'|Bad system call"
        r"|The model has crashed|Back-off restarting failed container"
        r"|Exception: SegFault|Subprocess aborted|[Kk]ernel (?:crashed while|appears to have died)"
        r"|corrupted (?:size vs\. prev_size|double-linked list)|munmap_chunk\(\): invalid|ERROR: AddressSanitizer"
        r"|code=killed, status=\d+/(?:SEGV|ABRT|BUS|FPE|TRAP)|general protection fault|Fatal Python error: .*"
        r"|double free or corruption|(?:free|malloc|realloc)\(\): (?:invalid|corrupted) \w+|stack smashing detected"
        r"|Speicherzugriffsfehler|Erreur de segmentation|Violaci.{1,2}n de segmento|Speicherabzug geschrieben"
        r"|段错误|核心已转储|Ошибка сегментирования"
        r"|0x[cC]0000(?:005|409|374|0[fF][dD])|-1073741819|-1073740791|3221225477|3221226505"
        rf"|{death_by((5, 6, 7, 8, 11), 'SEGV|ABRT|BUS|FPE|TRAP|SYS')})"
        r"|(?m:(?:^|[^a-z ]) *(Aborted|Bus error|Floating point exception|Trace/breakpoint trap)"
        r'(?:\r?$|\\[rn]|"| {2}))|((?:\w+ )?\(?core dumped\)?|dumped core|signal: (?:aborted|bus error))'
        r"|runner (?:process has )?terminated\W+(?:error\W+)?(exit status \w+)",
        "llama.cpp crashed: {}",
        _REPORT,
        unless=NOT_A_DEATH,
    ),
    crash(
        r'(?m:\bKilled(?:: 9|\r?$|\\[rn]|"| {2}))|signal: killed|Received \\?"killed\\?" signal'
        rf"|{_ZSH}killed|{_shell_says('Killed')}|Getötet|Processus arrêté|已杀死|{death_by((9,), 'KILL')}",
        "llama.cpp was killed",
        "If nobody stopped it, the host most likely ran out of memory: see dmesg. " + " ".join(ROOM_ON_THE_HOST),
        unless=NOT_A_DEATH,
        reason=Reason.KILLED,
    ),
    timeout(
        r"(timed out waiting for llama runner to start|connection closed before server finished loading)",
        "the model took too long to load: {}",
        "Keep the model on a fast local disk, and raise OLLAMA_LOAD_TIMEOUT or the client's own limit.",
    ),
    timeout(
        r"(DUE TO TIME LIMIT|timeout: sending signal \w+|CPU time limit exceeded|exit (?:code|status) 124\b"
        r"|has timed out after \d+ minutes|exceeded the maximum execution time|execution took longer than"
        r"|job killed: walltime|Cancelling nested steps due to timeout|Watchdog timeout"
        r"|with result 'timeout'|failed (?:liveness|startup) probe|health check (?:failed|timed out) after)",
        "the program was stopped at a time limit: {}",
        "Raise the limit of the job or wrapper that started it. If it should be faster, check the placement.",
    ),
    crash(
        r"DUE TO (NODE FAILURE|PREEMPTION)",
        "Slurm ended the job: {}",
        "Submit it again. `sacct` shows why the job lost its node.",
        reason=Reason.KILLED,
    ),
    # Programs also use these signals to reload or to report, so only a line that tells of a death counts.
    crash(
        rf"(code=killed, status=\d+/(?:{_OTHER_SIGNALS})|(?i:(?:terminated|killed) (?:by|with)|died with)"
        rf"(?: signal)?[ <]+(?:Signals\.)?(?:SIG(?:{_OTHER_SIGNALS})|1[0234]?|3|25)\b"
        rf"|{_ZSH}(?:hangup|quit|broken pipe|alarm)|signal: (?:hangup|quit|broken pipe|alarm clock))"
        r"|line \d+: +\d+ (Quit|Broken pipe)"
        r"|(?m:(Hangup|Alarm clock|User defined signal [12]|File size limit exceeded)"
        r'(?:: \d+)?(?:\r?$|\\[rn]|[",;\t]| {2}))',
        "llama.cpp was ended by a signal: {}",
        "A hangup comes from a closed terminal: start it with nohup, or as a service. A broken pipe means that the "
        "reader of its output had left. Otherwise check ulimit, and what the job's scheduler sends.",
    ),
)

UNEXPLAINED = (
    crash(
        r"(failed to (?:de|en)code, ret = -[23]|llama_decode returned -[23]|failed to compute graph.*"
        r"|graph_compute_async failed with error.*|Compute error\.)",
        "a batch could not be computed: {}",
        _VERBOSE,
    ),
    crash(r"failed to initialize the context: (.+)", "the context could not be made: {}", "Check the options."),
    model_file(
        r"error loading model: (.+)",
        "the model did not load: {}",
        "Compare the file's hash with the publisher's. If it is right, the file may be too new: {update}.",
    ),
    model_file(
        r"(?i:failed to (?:load|apply|init|initialize) (?:the )?((?:multimodal|vision|draft|CLIP|mmproj|decision) model"
        r"|mmproj|lora adapter|control vector))",
        "the {} did not load",
        "Check its path, and that it was made for this model. The lines before this one may give the cause.",
    ),
    model_file(r"(?:[Ff]ailed|unable|Could not) (?:to )?load (?:text )?model", "the model did not load", _VERBOSE),
    crash(
        r"(?:[Ff]ailed|unable) to create[ _](?:llama_|MTP |draft )?context",
        "the context could not be made",
        _VERBOSE,
    ),
    crash(
        r"(model runner has unexpectedly stopped|llama runner process (?:has terminated|no longer running))",
        "Ollama's runner has died: {}",
        "Read the lines before this one in the log of Ollama's server, with {verbose}.",
        unless="signal: (?:terminated|interrupt)",
    ),
    crash(
        r"exiting due to .* error|the server exited before becoming ready|failed to initialize HTTP server",
        "the server exited before it was ready",
        _VERBOSE,
    ),
)

EXITED = crash(
    r"(?:[Ee]xit(?:ed)?(?: with)?(?: exit)? (?:code|status):? |code=exited, status=|Exited \(|\*\*\* \[.*\] Error )"
    r"(-?\d+)\b",
    "the program ended with the exit status {}",
    "Read the lines before this one. llama.cpp's router also reports a model that died by a signal as status 1.",
    # SIGINT and SIGTERM stop a program on purpose. The two long numbers are Ctrl-C on Windows.
    unless=r"(?:code|status|Exited|Error)\W+(?:0|-2|15|130|143|3221225786|1073741510)\b",
)
"""It counts only after a load, or in a router. Otherwise it is more likely about a build or another program."""
