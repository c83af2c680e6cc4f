from torchmedic.probe.introspect.frame_locals import lines_assigning


def sample(step):
    loss, accuracy = step()  # Python 3.13 makes one instruction of both stores
    return [each + loss for each in accuracy]


def test_each_name_of_a_tuple_is_assigned_and_a_name_that_is_read_is_not():
    code = sample.__code__
    for name in ("loss", "accuracy"):
        assert lines_assigning(code, name) == {code.co_firstlineno + 1}
    assert lines_assigning(code, "step") == set()
