from mlp_select.files.atomic import CopyOf, _staging_beside, write_file, write_folder


def test_a_write_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    (tmp_path / ".out[1].0123abcd.tmp/inner").mkdir(parents=True)
    (tmp_path / ".out[1].notes.tmp").touch()
    write_folder(tmp_path / "out[1]", {"a": b""}, replaces=())
    assert sorted(x.name for x in tmp_path.iterdir()) == [".out[1].notes.tmp", "out[1]"]


def test_a_write_leaves_a_live_one_alone(tmp_path):
    with _staging_beside(tmp_path / "out") as staging:
        staging.touch()
        write_file(tmp_path / "out", b"", force=True)
        assert staging.exists()


def test_a_copy_follows_links(tmp_path):
    (tmp_path / "real").write_text("content")
    (tmp_path / "link").symlink_to("real")
    write_folder(tmp_path / "out", {"copy": CopyOf(tmp_path / "link")}, replaces=())
    (tmp_path / "real").unlink()
    assert (tmp_path / "out/copy").read_text() == "content"
