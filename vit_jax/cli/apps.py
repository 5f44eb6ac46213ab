"""The commands that start a server: `label` and `serve`."""

import argparse
import contextlib
import json
import os

from threadpoolctl import threadpool_limits

from vit_jax.cli.arguments import load_options_of, named_classifier, table_options_of, with_labels
from vit_jax.messages import InputError, listed, printable, say
from vit_jax.runtime.startup import keep_freed_memory


def run_label(arguments: argparse.Namespace) -> None:
    from vit_jax.labelling.judge import judge_of  # `serve` has no need of their libraries.
    from vit_jax.labelling.session import Labelling

    if not (arguments.out or arguments.next):
        raise InputError("Say where the labels should go, with --out=labels.csv.")
    if arguments.json and not arguments.next:
        raise InputError("--json only works with --next=N. Add that flag, or leave out --json.")

    def opened() -> Labelling:
        session = Labelling(
            arguments.source, arguments.out, tags=arguments.tags, **table_options_of(arguments)
        )
        session.model = judge_of(arguments.model, load_options_of(arguments), "label")
        say(f"The features are computed in {session.model.precision}.")
        return session

    if arguments.next:
        with opened() as session:
            chosen = session.next(arguments.next)
            causes = dict.fromkeys(session.missing(), "it is missing") | session.unreadable
        if problems := [f"{session.paths[n]}: {why}" for n, why in causes.items()]:
            say(f"Warning: passing over {len(problems):,} that cannot be read:{listed(problems)}")
        if not chosen:
            say("No image is left to label. To ignore the labels, add --label-column=none.")
        for each in chosen:
            print(json.dumps(each) if arguments.json else printable(each["path"]))
        return

    from vit_jax.app import label, server

    with server.listening(arguments.host, arguments.port) as listener, opened() as session:
        app = label.labelling_app(session, printable(arguments.out), arguments.host)
        with contextlib.suppress(KeyboardInterrupt):  # A background job's server just returns.
            server.run(app, listener)
        say(f"Stopped. The labels are in {arguments.out}.")
        os._exit(130)  # Features may still be computing, on a thread that cannot be stopped.


def run_serve(arguments: argparse.Namespace) -> None:
    from vit_jax.app import serve, server

    with server.listening(arguments.host, arguments.port) as listener:
        model = with_labels(named_classifier(arguments, "serve"), arguments)
        keep_freed_memory()
        threadpool_limits(1)  # NumPy's threads spin after each product, on the model's cores.
        say("Compiling the model for each size of batch.")
        name = printable(os.path.basename(os.path.abspath(arguments.model)))
        server.run(serve.serving_app(model, name, arguments.host), listener)
