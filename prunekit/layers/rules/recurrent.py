"""Rules for GRU, LSTM, RNN and their cells. All layers and directions share `hidden_size`, so lose the same units."""

from torch import nn

from .rule import At, Axis, register

_GATES = {"LSTM": 4, "GRU": 3}


@register(nn.RNNBase)
def recurrent(layer: nn.RNNBase) -> list[Axis]:
    gates = _GATES.get(layer.mode, 1)
    directions = ["", "_reverse"] if layer.bidirectional else [""]
    first = [f"l0{direction}" for direction in directions]
    deeper = [f"l{depth}{direction}" for depth in range(1, layer.num_layers) for direction in directions]
    cells = first + deeper
    columns = [At(f"weight_ih_{cell}", 1) for cell in first]
    features = Axis(layer.input_size, inputs=[At(0, -1)], columns=columns, attributes=["input_size"])
    outputs = [At(0, -1, len(directions)), At(1, -1)]  # the sequence and the last state
    if layer.proj_size:
        reason = "an LSTM with proj_size has two hidden widths; use proj_size=0 and a Linear after it"
        filters = [At(f"weight_hr_{cell}", 0) for cell in cells]
        return [features, Axis(layer.proj_size, outputs=outputs[:1], filters=filters, locked=reason)]
    hidden = Axis(
        layer.hidden_size,
        inputs=[At(1, -1)],
        outputs=outputs,
        filters=[At(f"weight_{kind}_{cell}", 0, gates) for cell in cells for kind in ("ih", "hh")],
        columns=[At(f"weight_hh_{cell}", 1) for cell in cells]
        + [At(f"weight_ih_{cell}", 1, len(directions)) for cell in deeper],
        tensors=[At(f"bias_{kind}_{cell}", 0, gates) for cell in cells for kind in ("ih", "hh") if layer.bias],
        attributes=["hidden_size"],
    )
    return [features, hidden]


@register(nn.RNNCellBase)
def cell(layer: nn.RNNCellBase) -> list[Axis]:
    gates = layer.weight_hh.shape[0] // layer.hidden_size
    hidden = Axis(
        layer.hidden_size,
        inputs=[At(1, -1)],
        outputs=[At(0, -1), At(1, -1)],
        filters=[At("weight_ih", 0, gates), At("weight_hh", 0, gates)],
        columns=[At("weight_hh", 1)],
        tensors=[At("bias_ih", 0, gates), At("bias_hh", 0, gates)],
        attributes=["hidden_size"],
    )
    return [Axis(layer.input_size, inputs=[At(0, -1)], columns=[At("weight_ih", 1)], attributes=["input_size"]), hidden]
