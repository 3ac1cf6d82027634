"""The variables that carry the pytest plugin's options to `assert_replays`, on every rank."""

RUNS = "MEGATRON_DET_REPLAY_RUNS"
STRESS = "MEGATRON_DET_REPLAY_STRESS"
