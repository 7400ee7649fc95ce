"""Which of ms-swift's requests for log-probs run a pass."""

import contextlib
from unittest import mock

import pytest
import torch


@pytest.fixture
def trainer():
    from swift_omni_grpo import OmniGRPOTrainer

    trainer = object.__new__(OmniGRPOTrainer)
    vars(trainer).update(
        model=torch.nn.Identity(),
        teacher_model=None,
        passes=mock.Mock(teacher=None),
        args=mock.Mock(),
        use_fast_infer=True,
        _teacher_use_disable_adapter=False,
        load_teacher_model_context=contextlib.nullcontext,
        _one_pass=mock.Mock(return_value=(torch.tensor([[-1.0, -2.0]]), None)),
    )
    return trainer


def collated():
    from swift_omni_grpo.backends.planning import PlannedBatch
    from swift_omni_grpo.records import OmniSample

    mask = torch.ones(1, 2, dtype=torch.bool)
    return PlannedBatch(mask, torch.tensor([False]), torch.tensor([2]), samples=[OmniSample(messages=[])])


def test_collating_runs_no_pass_and_the_loss_does(trainer):
    def stock(trainer, batch):
        return trainer._get_per_token_logps_and_entropies(trainer.model, {}, batch)

    with mock.patch("swift.rlhf_trainers.GRPOTrainer._prepare_batch_inputs", stock):
        assert trainer._prepare_batch_inputs(collated()) == (None, None)
    assert not trainer._one_pass.called
    assert stock(trainer, collated())[0].tolist() == [[-1, -2]]
    assert trainer._one_pass.call_args.args[0] == "policy"


@pytest.mark.parametrize("own_prompt", [False, True])
def test_a_teachers_pass_runs_while_collating_and_is_not_taken_for_the_policys(trainer, own_prompt):
    view = {"teacher_model_inputs": {}, "teacher_grpo_batch": collated()} if own_prompt else {}

    def stock(trainer, batch):
        return trainer._compute_teacher_logps({}, batch, origin_data=None, **view)

    with mock.patch("swift.rlhf_trainers.GRPOTrainer._prepare_batch_inputs", stock):
        assert trainer._prepare_batch_inputs(collated()).tolist() == [[-1, -2]]
    assert [call.args[0] for call in trainer._one_pass.call_args_list] == ["teacher"]


def test_a_teacher_that_reads_the_sampled_tokens_as_other_text_is_refused(template):
    from swift.rlhf_trainers.utils import encode_sample

    from swift_omni_grpo.backends.teacher import encoded_for
    from swift_omni_grpo.errors import ConfigError
    from swift_omni_grpo.media.probe import untruncated
    from swift_omni_grpo.records import OmniSample

    teacher, student = untruncated(template, "train"), mock.Mock()
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "A"}]
    sample = OmniSample(messages=messages, response_token_ids=[40, 41])
    sample.encoded = encode_sample(sample, teacher)
    assert encoded_for(teacher, teacher, [sample])[0].encoded["labels"] == sample.encoded["labels"]
    student.tokenizer.convert_ids_to_tokens.return_value = ["other", "text"]
    with pytest.raises(ConfigError, match="the student's tokenizer"):
        encoded_for(teacher, student, [sample])
