"""Cuts a model down to one pipeline stage, in place. Its tensors keep their names from the unsplit model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_diloco.comm.tensors import fsdp_modules, is_dtensor, local
from lightning_diloco.replica.placement import Tie
from lightning_diloco.replica.ties import TensorAttribute, aliases, declared_ties, tensor_attributes, unite

_ATTRIBUTE = "_diloco_split"


def split_of(model: nn.Module) -> "Split | None":
    """Return how an earlier `fit`, `validate`, `test` or `predict` split this model, or None if none did."""
    return vars(model).get(_ATTRIBUTE)


def stages_of(model: Any, count: int | None = None) -> list[nn.Module]:
    if not hasattr(model, "configure_pipeline"):
        raise TypeError(f"A pipeline needs `{type(model).__name__}.configure_pipeline()`, to list the stages' modules.")
    given = model.configure_pipeline()
    stages = list(given) if isinstance(given, list | tuple | nn.ModuleList | nn.Sequential) else []
    if not stages or not all(isinstance(stage, nn.Module) for stage in stages):
        raise TypeError(f"`configure_pipeline` must return a list of modules, one per stage, but returned {given!r}.")
    if count not in (None, len(stages)):
        raise ValueError(
            f"`Pipeline(stages={count})` doesn't match `configure_pipeline`, which returned {len(stages)} stages. "
            "Change one of them."
        )
    model_parameters = set(model.parameters())
    for index, stage in enumerate(stages):
        if unknown := [name for name, parameter in stage.named_parameters() if parameter not in model_parameters]:
            raise ValueError(
                f"Stage {index} has parameters that the model doesn't, and that would not be trained: {unknown}. "
                "Build stages from the model's own submodules."
            )
    return stages


class Split:
    """One stage's part of a model. The constructor checks the plan, in the same way on all ranks, and `cut` applies it.

    The other stages' tensors leave `parameters()` and `state_dict()`. They remain as attributes that hold meta tensors,
    so that code such as `self.head.weight.requires_grad_()` still runs on every rank.
    A parameter that no stage uses stays on the first stage.
    A buffer that no stage uses, such as a loss's class weights, stays on every stage, and the first stage saves it.
    """

    def __init__(
        self,
        model: nn.Module,
        stage: int,
        count: int,
        shared: Sequence[Sequence[str]],
        earlier: list[list[TensorAttribute]],
    ) -> None:
        self.model = model
        self.stage = stage
        self.count = count
        self.shared = shared
        stages = stages_of(model, count)
        attributes = tensor_attributes(model)
        members = [set(module.modules()) for module in stages]
        held = [{*module.parameters(), *module.buffers()} for module in stages]
        self._runs_on = {m: [i for i in range(count) if m in members[i]] for m in model.modules()}
        # A stage may also hold a bare parameter without the module that owns it.
        users = {
            name: self._runs_on[attribute.owner] or [i for i in range(count) if attribute.value in held[i]]
            for name, attribute in attributes.items()
        }
        declared = [names for entry in shared for names in declared_ties(model, entry)]
        for names in declared:
            if len({i for name in names for i in users[name]}) < 2 or not all(users[name] for name in names):
                raise ValueError(
                    f"A tie must span at least two stages, but these are used by the stages "
                    f"{ {name: users[name] for name in names} }. Within a stage, assign one parameter to both modules."
                )

        self.ties: list[Tie] = []
        # Persistent buffers that several stages keep.
        self.buffer_ties: list[Tie] = []
        # Maps each name that leaves this stage to another name under which its tensor stays, or to None.
        self._foreign: dict[str, str | None] = {}
        self._kept: list[tuple[list[str], bool]] = []
        self._unsaved: list[str] = []
        self._stand_ins: dict[str, Tensor] = {}
        self._known_to_fsdp: dict[TensorAttribute, Tensor] = {}
        saved = model.state_dict().keys()
        for names in aliases(attributes, earlier, declared):
            self._plan(names, users, attributes, is_saved=names[0] in saved)
        self._check_fsdp(attributes, users)

    def _plan(
        self, names: list[str], users: dict[str, list[int]], attributes: dict[str, TensorAttribute], is_saved: bool
    ) -> None:
        first = attributes[names[0]]
        stages = tuple(sorted({stage for name in names for stage in users[name]}))
        if first.is_buffer and not stages:
            stages = tuple(range(self.count))
            kept = names
            if self.stage > 0:
                self._unsaved += names
        else:
            kept = [name for name in names if self.stage in (users[name] or stages[:1] or [0])]
        if len(stages) > 1 and (is_saved or not first.is_buffer):
            (self.buffer_ties if first.is_buffer else self.ties).append(Tie(tuple(names), stages))
        source = min(names, key=lambda name: min(users[name], default=self.count))
        if kept:
            self._kept.append((kept, attributes[source].value.requires_grad))
        stand_in = torch.empty(first.value.shape, dtype=first.value.dtype, device="meta")
        stand_in = stand_in if first.is_buffer else nn.Parameter(stand_in, attributes[source].value.requires_grad)
        for name in (name for name in names if name not in kept):
            self._foreign[name] = kept[0] if kept else None
            self._stand_ins[name] = stand_in

    def _check_fsdp(self, attributes: dict[str, TensorAttribute], users: dict[str, list[int]]) -> None:
        stages_of_unit: dict[object, list[int]] = {}
        for module in fsdp_modules(self.model):
            stages = self._runs_on[module]
            inside = {
                stage
                for name, attribute in attributes.items()
                if attribute.owner in module.modules()
                for stage in users[name]
            }
            if not inside <= set(stages) or stages_of_unit.setdefault(module._get_fsdp_state(), stages) != stages:
                raise ValueError(
                    f"`fully_shard` was applied to a {type(module).__name__} that reaches beyond one pipeline stage. "
                    "Apply it to the stages, or to modules inside them."
                )

    def cut(self) -> None:
        attributes = tensor_attributes(self.model)
        for names, trainable in self._kept:
            unite(self.model, attributes, names)
            attributes[names[0]].value.requires_grad_(trainable)
        for module in fsdp_modules(self.model):
            if self.stage not in (self._runs_on[module] or [0]):
                self._free_fsdp(module)
        self._attributes = {name: attributes[name] for name in {*self._foreign, *filter(None, self._foreign.values())}}
        for name in self._unsaved:
            attributes[name].owner.register_buffer(attributes[name].key, attributes[name].value, persistent=False)
        for owner, name in {attributes[name].owner: name for name in self._foreign}.items():
            if owner is not self.model:
                owner.register_forward_pre_hook(partial(_refuse_forward, name, self.stage), prepend=True)
        self._hide()
        vars(self.model)[_ATTRIBUTE] = self

    def _free_fsdp(self, module: nn.Module) -> None:
        """Free the shards of an FSDP2 module that belongs to another stage.

        FSDP2 keeps references to the shards' memory, and expects to find its own DTensors whenever the model is moved.
        """
        storages = [local(p).untyped_storage() for p in module.parameters() if is_dtensor(p) and not p.is_meta]
        module._apply(lambda tensor: torch.empty_like(tensor, device="meta") if is_dtensor(tensor) else tensor)
        self._known_to_fsdp |= {
            attribute: attribute.value
            for attribute in tensor_attributes(module).values()
            if is_dtensor(attribute.value)
        }
        for storage in storages:
            storage.resize_(0)

    @contextmanager
    def whole_model(self) -> Iterator[None]:
        """Make the model list all its tensors again inside this block. The other stages' tensors are meta tensors."""
        for name in self._foreign:
            attribute = self._attributes[name]
            attribute.registry[attribute.key] = vars(attribute.owner)[attribute.key] = self._stand_in(name)
        try:
            yield
        finally:
            self._hide()

    def prune(self, optimizer: Optimizer) -> None:
        """Take the other stages' parameters out of an optimizer that was built over the whole model."""
        foreign = set(self._stand_ins.values())
        for group in optimizer.param_groups:
            stays = [parameter not in foreign for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [item for item, keep in zip(group[key], stays, strict=True) if keep]
        for parameter in foreign:
            optimizer.state.pop(parameter, None)

    def _stand_in(self, name: str) -> Tensor:
        alias = self._foreign[name]
        return self._stand_ins[name] if alias is None else self._attributes[alias].value

    def _hide(self) -> None:
        for name in self._foreign:
            attribute = self._attributes[name]
            attribute.set(None)
            vars(attribute.owner)[attribute.key] = self._known_to_fsdp.get(attribute, self._stand_in(name))


def _refuse_forward(name: str, stage: int, *_: Any) -> None:
    raise RuntimeError(
        f"{name} is not part of pipeline stage {stage}, which this rank runs. Run the model through "
        "`trainer.strategy.pipeline_step`, or load `load_global_weights(path)` into a new, unsplit model."
    )
