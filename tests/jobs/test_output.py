from hypothesis import given, strategies as st

from obsray.jobs import output


def follow(folder, piece):
    text, offset = "", 0
    while (more := output.read(folder, offset, piece, final=True))[1] != offset:
        text, offset = text + more[0], more[1]
    return text


@given(st.text("aé€😀\n", max_size=40), st.integers(1, 7), st.integers(4, 9))
def test_characters_survive_however_writes_segments_and_reads_cut_them(
    tmp_path_factory, text, written, piece
):
    folder, data = tmp_path_factory.mktemp("job"), text.encode()
    writer = output.OutputWriter(folder, limit=len(data) + 4)
    for start in range(0, len(data), written):
        writer.write(data[start : start + written])
    writer.close()
    assert follow(folder, piece) == text


def test_old_output_is_dropped_at_the_limit_and_the_reader_is_told(tmp_path):
    writer = output.OutputWriter(tmp_path, limit=400)
    for number in range(1000):
        writer.write(b"line %04d\n" % number)
    writer.close()
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 400
    lines = follow(tmp_path, 64).splitlines()
    assert lines == [
        "[obsray: 9,600 bytes of output were not kept]",
        *(f"line {n:04}" for n in range(960, 1000)),
    ]


def test_half_a_character_waits_for_its_rest_unless_the_job_has_ended(tmp_path):
    writer = output.OutputWriter(tmp_path, limit=400)
    writer.write(b"a\xe2\x82")
    writer.close()
    assert output.read(tmp_path, 0, 100, final=False) == ("a", 1)
    assert output.read(tmp_path, 1, 100, final=True) == ("\ufffd", 3)


@given(st.binary(max_size=60), st.integers(0, 60), st.integers(1, 30))
def test_another_heads_copy_adds_only_what_is_missing_and_a_writer_goes_on_after_it(
    tmp_path_factory, data, had, copied
):
    here, there = tmp_path_factory.mktemp("here"), tmp_path_factory.mktemp("there")
    data = data.hex().encode()[: len(data)]
    for folder, written in ((here, data[:had]), (there, data)):
        writer = output.OutputWriter(folder, limit=100)
        for byte in written:
            writer.write(bytes([byte]))
        writer.close()
    output.add(here, *output.latest(there, copied))
    writer = output.OutputWriter(here, limit=4000)
    assert writer.offset == len(data)
    gap = len(data) - copied - had
    note = f"[obsray: {gap} bytes of output were not kept]\n".encode()
    assert follow(here, 7).encode() == (data[:had] + note + data[-copied:] if gap > 0 else data)
