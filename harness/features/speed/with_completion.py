"""Rows for a model with an encoder and a decoder, from the timings that llama-completion logs."""

from dataclasses import replace

from harness.features.run.steps import answer
from harness.features.speed.checks.rows import logged_speeds
from harness.features.speed.rows import TimedProcess, make_row
from harness.processes.runner import about_model
from harness.schema.speed import Row, SpeedTest, Usage
from harness.system import host, logfile

_TRIES = 5
_FOUND = {"cache_use": "each repetition is a process of its own", "output_policy": "greedy, and on past the end"}


def row(run: TimedProcess, test: SpeedTest) -> Row:
    context, memory = run.context, host.usable_memory()
    tokens, log = test.tokens + 1, context.folder.path(run.log)  # the last token is sampled, and never decoded
    args = (*context.recipe.run.args, "--ignore-eos", "-n", str(tokens))
    settings = context.recipe.run.model_copy(update={"tokens": tokens, "args": args})
    timed = context.changed(recipe=context.recipe.model_copy(update={"run": settings}))
    # llama-completion can end before its log's thread has written the timings. It is then started again.
    for _ in range(_TRIES * run.repetitions):
        argv, session, *_ = answer(timed, log)
        if session.status != 0 or len(logged_speeds(logfile.from_file(log))) == run.repetitions:
            break
    return make_row(
        replace(run, argv=argv, found=_FOUND),
        test,
        Usage(),
        program=context.program,
        status=session.status,
        stopped_because=session.stopped_because,
        memory_bytes=memory,
        **about_model(context.model, context.log_format, context.extras),
    )
