import pytest

from megatron_det.selftest.redaction import HOST, PATH, USER, redact

NAMES = {"node7": HOST, "ann": USER, "/data/my runs": PATH}


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("NODE7.cluster.example:29500 and node7-ib0<4321>.", "<host>:29500 and <host><4321>."),
        ("node7:123:456 [0] NCCL WARN", "<host>:123:456 [0] NCCL WARN"),
        ("ann cannot write torchinductor_ann", "<user> cannot write torchinductor_<user>"),
        ("closed by [10.0.0.12]:4455 and 10.0.0.1.", "closed by [<address>]:4455 and <address>."),
        ("to [fe80::1c2:3ff:fe00:1%ib0]:80 or ::1", "to [<address>]:80 or <address>"),
        ("2001:db8:0:1:2:3:4:5 refused", "<address> refused"),
        ("No such file: '/mnt/a b/c d.bin'", "No such file: '<path>'"),
        ("cannot read /data/my runs/x: gone", "cannot read <path>: gone"),
        ("in runs/a, ~/b and s3://bucket/key", "in <path>, <path> and s3:<path>"),
        ('File "/home/bob/lib/torch/nn/module.py", line 3', 'File "module.py", line 3'),
        ("[/pytorch/third_party/gloo/pair.cc:547]", "[pair.cc:547]"),
        ("at::cuda::mm gave 1.5e-3 in torch 2.14.1", "at::cuda::mm gave 1.5e-3 in torch 2.14.1"),
    ],
)
def test_private_words_go_and_the_rest_stays(text, left):
    assert redact(text, NAMES) == left
