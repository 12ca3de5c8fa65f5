"""`headrace demo`: the whole thing at once."""

from dataclasses import asdict

import click

from headrace.cli.interrupts import interrupt_once, run_async
from headrace.cli.live_view import LiveView, describe
from headrace.cli.options import echo_json, json_option
from headrace.cli.scenario_options import Factor
from headrace.core.errors import HeadraceError
from headrace.local.sources import any_broker
from headrace.rehearsal.demo import demo_script, run_demo


@click.command("demo")
@click.option("--compress", type=Factor(0.1, 20), default=1.0, help="Run this many times faster.")
@json_option
def command(compress: float, as_json: bool) -> None:
    """Replay a burst into an autoscaled fleet of real workers, beside its prediction. Stop one worker
    midway, slow the handler down for a while, and account for every message.

    It takes about a minute, and exits 1 if a message is lost. It uses the broker that HEADRACE_BROKER__URL
    names, or else starts one, which needs the `local` extra.

    \b
    Example:
      headrace demo
    """
    interrupt_once()
    script = demo_script(compress)
    with LiveView(script, stderr=as_json) as view, any_broker(view.say) as broker:
        balance = run_async(run_demo(script, broker, view))
    if as_json:
        echo_json(asdict(balance))
    else:
        click.secho(f"\n{describe(balance)}", bold=True)
    if balance.lost:
        raise HeadraceError(f"Messages were lost. The first are numbers {balance.first_lost}.")
