"""Times a Hugging Face model's training step, as one contender runs it."""

import argparse
import gc
import importlib
import math
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from peers.cases import Case
from peers.clock import sustained_ms
from peers.operators import liger_chunking
from peers.plan import Model, Row, model_of, step_counts
from peers.results import FAILED, LEARNING_RATE, LORA_ALPHA, OK, fault, summary
from peers.setups import LORA_SETUPS, PATCHED, SETUPS, Setup

# Enough for Liger to compile the loss kernel that it uses for any larger vocabulary.
WARM_UP_VOCAB = 32768


def with_adapters(model: Any, rank: int, fp32: bool) -> Any:
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=LORA_ALPHA,
        lora_dropout=0.0,
        target_modules="all-linear",
    )
    return peft.get_peft_model(model, config, autocast_adapter_dtype=fp32)


def trained_parameters(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def build(setup: Setup, sizes: Model, lora_rank: int | None, device: str, ranks: int) -> Any:
    if setup.engine == "liger":
        importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3()
    config = transformers.AutoConfig.for_model(
        "qwen3",
        vocab_size=sizes.vocab,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        tie_word_embeddings=False,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        base = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
        # PEFT wraps the base, which keeps the blocks and the loss.
        model = with_adapters(base, lora_rank, fp32=setup.autocast) if lora_rank else base
    model.train()
    if setup.checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    if setup.engine == PATCHED:
        import stepfuse.hf

        linear: Any = setup.precision
        stepfuse.hf.patch(model, linear=linear)
    elif setup.engine == "compile":
        for block in base.model.layers:
            block.compile(dynamic=False)
        base.loss_function = torch.compile(base.loss_function, dynamic=False)
    if ranks > 1:
        mesh = init_device_mesh(device, (ranks,))
        for unit in (*base.model.layers, model):
            fully_shard(unit, mesh=mesh)
    return model


class Step:
    def __init__(self, contender: str, options: argparse.Namespace) -> None:
        self.setup = SETUPS[contender]
        self.lora_rank: int | None = options.lora_rank if contender in LORA_SETUPS else None
        self.options = options
        self.device: str = options.device
        self.sizes = model_of(options)
        self.trained: tuple[Any, torch.optim.Optimizer] | None = None

    def prepare(self, case: Case) -> None:
        """Compiles on few layers. All contenders do this at once, so it must take little memory."""
        # On a frozen embedding the first block's input has no gradient, so it compiles apart.
        sizes = replace(self.sizes, layers=2 if self.lora_rank else 1)
        if self.setup.engine != "compile":
            sizes = replace(sizes, vocab=min(sizes.vocab, WARM_UP_VOCAB))
        model = self._build(sizes)
        self._loss(model, case).backward()  # type: ignore[no-untyped-call]

    def measure(self, case: Case) -> Row:
        # A step that fails may leave half-made state, so only a success hands the model on.
        (model, optimizer), self.trained = self.trained or self._start(), None
        parameters = trained_parameters(model)
        losses = []

        def step() -> None:
            loss = self._loss(model, case)
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        # A full collection takes as long as a step, unless it can pass over the imports.
        gc.freeze()
        try:
            times_ms = sustained_ms(step, self.device, *step_counts(self.options, case))
        finally:
            gc.unfreeze()
        if not all(math.isfinite(loss) for loss in losses):
            return fault(FAILED, "the loss is not finite")
        self.trained = model, optimizer
        row: Row = {"status": OK, "layers": self.sizes.layers, "loss": float(losses[-1])}
        row["recompute"] = "every block" if model.is_gradient_checkpointing else "none"
        if self.device == "cuda":
            free, total = torch.cuda.mem_get_info()
            row |= {"peak_bytes": torch.cuda.max_memory_allocated(), "card_bytes": total - free}
        return row | self._chunking(case) | summary("ms", times_ms)

    def _build(self, sizes: Model) -> Any:
        return build(self.setup, sizes, self.lora_rank, self.device, self.options.ranks)

    def _start(self) -> tuple[Any, torch.optim.Optimizer]:
        model = self._build(self.sizes)
        parameters = trained_parameters(model)
        torch.manual_seed(torch.distributed.get_rank() if self.options.ranks > 1 else 0)
        optimizer = torch.optim.AdamW(
            parameters, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1, fused=True
        )
        # Moments made among a step's activations would fragment the memory of the later lengths.
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        if self.device == "cuda":
            torch.cuda.empty_cache()
        return model, optimizer

    def _chunking(self, case: Case) -> dict[str, int]:
        if self.setup.engine != "liger":
            return {}
        least = self.options.liger_chunk_tokens
        return liger_chunking(case.shape[0], self.sizes.hidden, self.sizes.vocab, least)

    def _loss(self, model: Any, case: Case) -> Tensor:
        tokens = torch.randint(model.config.vocab_size, (1, *case.shape), device=self.device)
        settings: dict[str, Any] = {}
        if chunking := self._chunking(case):
            settings = {"chunk_mem_const": chunking["chunk_mem_const"], "return_dict": True}
        # Given its masks ready-made, transformers does not synchronise to look for packed
        # sequences. With none, attention is causal and reads the KV heads without repeating them.
        masks = {"full_attention": None}
        with torch.autocast(self.device, torch.bfloat16, enabled=self.setup.autocast):
            output = model(input_ids=tokens, labels=tokens, attention_mask=masks, **settings)
        loss: Tensor = output.loss
        return loss
