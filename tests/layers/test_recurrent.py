"""Hidden units of GRU, LSTM and RNN."""

import pytest
import torch
from support import Wired, locks, prune_and_check, widths
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import prunekit as pk


def open_widths(groups):
    return {name: group.width for name, group in groups.items() if not group.locked}


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}])
def test_an_encoder_whose_state_starts_a_decoder(kind, options):
    def wiring(m, source, target):
        return m.out(m.decoder(m.table(target), m.encoder(m.table(source))[1])[0])

    def build():
        layers = {"encoder": kind(6, 8, **options), "decoder": kind(6, 8, **options)}
        return Wired(wiring, table=nn.Embedding(11, 6), **layers, out=nn.Linear(16 if options else 8, 11))

    groups, model = prune_and_check(build, torch.randint(11, (4, 4)), torch.randint(11, (4, 4)))
    assert open_widths(groups) == {"table": 6, "encoder": 8}
    assert (model.decoder.input_size, model.decoder.hidden_size) == (3, 4)


def test_packed_sequences_and_both_final_states():
    def wiring(m, tokens, lengths):
        packed = pack_padded_sequence(m.table(tokens), lengths, batch_first=True, enforce_sorted=False)
        outputs, (last, _) = m.lstm(packed)
        return m.tags(pad_packed_sequence(outputs)[0]), m.label(torch.cat([last[-2], last[-1]], 1))

    def build():
        lstm = nn.LSTM(6, 8, bidirectional=True)
        return Wired(wiring, table=nn.Embedding(11, 6), lstm=lstm, tags=nn.Linear(16, 3), label=nn.Linear(16, 2))

    inputs = torch.randint(11, (3, 5)), torch.tensor([2, 5, 3])
    groups, _ = prune_and_check(build, *inputs)
    assert open_widths(groups) == {"table": 6, "lstm": 8}
    model = build()
    with pk.Pruner(model, None, inputs) as pruner:
        sum(x.square().sum() for x in model(*inputs)).backward()
        assert all(scores.min() > 0 for scores in pruner.scores().values()) and len(pruner.scores()) == 2


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_a_cell_in_a_loop(kind):
    def wiring(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return m.out(state[0] if kind is nn.LSTMCell else state)

    groups, _ = prune_and_check(lambda: Wired(wiring, cell=kind(3, 8), out=nn.Linear(8, 2)), torch.randn(2, 5, 3))
    assert open_widths(groups) == {"cell": 8}


def test_a_recurrence_written_by_hand():
    def wiring(m, x):
        state = x.new_zeros(len(x), m.cell.out_features)
        for step in x.unbind(1):
            state = m.cell(torch.cat([step, state], 1)).tanh()
        return m.out(state)

    groups, _ = prune_and_check(lambda: Wired(wiring, cell=nn.Linear(11, 8), out=nn.Linear(8, 2)), torch.randn(2, 5, 3))
    assert open_widths(groups) == {"cell": 8}


def starting(m, x):
    outputs, m.last = m.gru(x, m.start.repeat(1, x.shape[1], 1))
    return m.out(outputs)


def carrying(m, x):
    outputs, last = m.gru(x, m.state)
    m.state = last.detach()
    return m.out(outputs)


def recurrent(wiring, **parts):
    return Wired(wiring, gru=nn.GRU(3, 8), out=nn.Linear(8, 2), **parts)


@pytest.mark.parametrize("wrap", [nn.Parameter, torch.clone])
def test_a_start_state_is_sliced_and_a_stored_result_does_no_harm(wrap):
    model, x = recurrent(starting, start=wrap(torch.randn(1, 1, 8))), torch.randn(5, 2, 3)
    model(x)
    start = model.start.detach().clone()
    assert model.last.grad_fn
    pk.Pruner(model, None, x).remove("gru", [0, 1])
    assert torch.equal(model.start, start[..., 2:])
    model(x).sum().backward()


@pytest.mark.parametrize("state", [None, torch.zeros(1, 4, 8)])
def test_a_carried_buffer_is_sliced(state):
    model, x = recurrent(carrying, state=state), torch.randn(5, 4, 3)
    pruner = pk.Pruner(model, None, x)
    pruner.remove("gru", [0])
    model(x)
    carried = model.state.clone()
    pruner.remove("gru", [0])
    assert torch.equal(model.state, carried[..., 1:])
    assert model(x).shape == (5, 4, 2)


@pytest.mark.parametrize("state", [None, torch.zeros(1, 4, 8)])
def test_a_carried_plain_tensor_is_locked_with_the_remedy(state):
    model = recurrent(carrying)
    model.state = state
    assert (
        "`state`" in (reason := locks(pk.Pruner(model, None, torch.randn(5, 4, 3)))["gru"])
        and "register_buffer" in reason
    )


def test_a_start_state_made_in_forward():
    x = torch.randn(5, 2, 3)
    following = recurrent(lambda m, x: m.out(m.gru(x, torch.zeros(1, x.shape[1], m.gru.hidden_size))[0]))
    fixed = recurrent(lambda m, x: m.out(m.gru(x, torch.zeros(1, x.shape[1], 8))[0]))
    assert widths(pk.Pruner(following, None, x)) == {"gru": 8}
    assert "fixed numbers" in locks(pk.Pruner(fixed, None, x))["gru"]
