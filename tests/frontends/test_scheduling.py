"""The order in which xdist's workers get their cases."""

from unittest.mock import Mock

from truestep.frontends.pytest_glue.scheduling import SharedTraceScheduling

CASES = [
    "test_loss_match.py::test_gradients[cpu:eager-gpt-fp32-sgd]",
    "test_loss_match.py::test_gradients[cpu:eager-bert-fp32-sgd]",
    "test_loss_match.py::test_updates[cpu:eager-gpt-fp32-sgd]",
    "test_convergence.py::test_learns_as_the_cpu_does[cpu:eager-gpt_text-fp32-adamw]",
]


def test_long_runs_go_first_and_cases_of_one_model_stay_together():
    config = Mock(getvalue=lambda name: ["popen"])
    scheduler, worker = SharedTraceScheduling(config, Mock()), Mock(shutting_down=False)
    scheduler.add_node(worker)
    scheduler.add_node_collection(worker, CASES)
    scheduler.schedule()
    assert [call.args[0] for call in worker.send_runtest_some.call_args_list] == [[3], [0, 2]]
