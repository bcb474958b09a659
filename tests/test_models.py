"""Real models and trainers, unchanged."""

import pytest

pytestmark = pytest.mark.models

DISTILGPT2 = """
import torch
from torch._dynamo.utils import get_compilation_metrics, set_compilation_metrics_limit
from transformers import AutoModelForCausalLM

set_compilation_metrics_limit(10_000)
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=1)
model.forward = torch.compile(model.forward, backend="aot_eager")
model.generate(torch.randint(50_000, (1, 5)), max_new_tokens=3, do_sample=False, pad_token_id=0)
fact(generating=len(get_compilation_metrics()))

model.train()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for shape in [(2, 8), (2, 8), (2, 12), (3, 12)]:
    tokens = torch.randint(50_000, shape)
    model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
fact(records=[
    [m.compile_id, m.co_name, m.is_forward, sorted(m.restart_reasons or ()), m.duration_us / 1e6, m.recompile_reason]
    for m in get_compilation_metrics() if not m.is_runtime
])
"""


def test_spans_agree_one_for_one_with_torchs_records_for_generation_and_fine_tuning(run):
    job = run(DISTILGPT2)
    spans, records = job.telemetry.compiles(), job.facts["records"]
    assert 2 <= job.facts["generating"] < len(records) == len(spans)
    for span, (compile_id, function, is_forward, restarts, seconds, recompile) in zip(spans, records, strict=True):
        assert span["pytorch.compile.id"] == compile_id
        assert span["pytorch.compile.trigger"] == ("LAZY_BACKWARD" if is_forward is False else "DYNAMO")
        assert span["code.function.name"] == (function or span["code.function.name"])
        assert [text[:1000] for text in span.get("pytorch.compile.restart_reasons") or ()] == [
            t[:1000] for t in restarts
        ]
        assert (span.get("pytorch.compile.recompile_reason") or "")[:1000] == (recompile or "")[:1000]
        assert span.seconds == pytest.approx(seconds, rel=0.05, abs=0.02)
    assert any(record[5] for record in records)


def test_hugging_face_trainer_with_gradient_accumulation(run):
    script = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": torch.arange(6), "labels": torch.arange(6)}] * 28
    arguments = TrainingArguments(
        "out", num_train_epochs=1, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
    )
    fact(steps=Trainer(model, arguments, train_dataset=data).train().global_step)
    """
    job = run(script)
    assert job.telemetry.total("pytorch.step.duration") == job.facts["steps"] == 7
    assert job.telemetry.total("pytorch.dataloader.duration") == 14


def test_lightning_with_validation(run):
    script = """
    import lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def validation_step(self, batch):
            self.layer(batch)
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    loader = torch.utils.data.DataLoader(torch.ones(12, 2), batch_size=2)
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(Model(), loader, loader)
    fact(steps=trainer.global_step)
    """
    job = run(script)
    assert job.telemetry.total("pytorch.step.duration") == job.facts["steps"] == 12
