import json

import dask.config
from click.testing import CliRunner

from dask_hybrid.cli import main
from tests.clusters import cluster
from tests.scheduler.diagnostics.work import replace_durations, timed


def run(*arguments):
    result = CliRunner().invoke(main, ["history", *arguments])
    assert result.exit_code == 0, result.output
    return result.output


async def test_history_shows_what_a_scheduler_learned_and_clears_only_that(hybrid_directory):
    assert "has no durations" in run() and run("--json") == "[]\n"
    async with cluster(1, 1) as made:
        blur, (cpu,), (gpu,) = timed("blur", 0, 0), made.cpus, made.gpus
        for i, worker in enumerate([cpu, gpu, gpu]):
            await made.client.submit(blur, i, workers=worker.address)
        replace_durations(made, cpu=1.5, gpu=0.25)  # which counts as one more task on each
    on_cpu, on_gpu = json.loads(run("--json"))
    assert (on_cpu["prefix"], on_cpu["tasks"], on_gpu["tasks"]) == ("blur", 2, 3)
    assert (on_cpu["seconds"], on_gpu["seconds"], on_gpu["speedup"]) == (1.5, 0.25, 6)
    lines = [line for line in run("show", "BLUR").splitlines() if line.startswith("blur")]
    assert len(lines) == 2 and all("emulated" in line for line in lines)
    assert "no durations for 'other'" in run("show", "other")

    (notes := hybrid_directory / "history" / "notes.txt").touch()
    (hybrid_directory / "history" / f"{'0' * 32}.json").write_text("{damaged")
    assert len(json.loads(run("show", "--json"))) == 2
    assert "Deleted 3 records" in run("clear")
    assert list(notes.parent.iterdir()) == [notes]


def test_history_says_when_it_is_switched_off_or_a_setting_is_wrong():
    with dask.config.set({"hybrid.history": False}):
        assert "hybrid.history is false" in run()
    with dask.config.set({"hybrid.history": "maybe"}):
        result = CliRunner().invoke(main, ["history"])
    assert result.exit_code == 1 and "hybrid.history is 'maybe'" in result.output
