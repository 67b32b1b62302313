use crate::Workplace;

#[test]
fn each_mistake_gets_one_line_and_its_exit_code() {
    let place = Workplace::new();
    for (name, content) in
        [("empty.txt", ""), ("short.txt", "To be"), ("binary", "\0\0"), ("typo.toml", "zer0 = 1")]
    {
        std::fs::write(place.path(name), content).unwrap();
    }
    for (words, code, expected) in [
        ("--data missing.txt --ranks 2", 1, "missing.txt: No such file"),
        ("--data empty.txt --ranks 2", 1, "empty.txt: the text is empty"),
        ("--data short.txt --ranks 2", 1, "the text has 5 bytes, and a context of 64 needs 650"),
        ("--data binary", 1, "no text was found"),
        ("--data /dev/zero", 1, "a regular file or a folder"),
        ("--data text.txt --model cnn", 1, "text.txt: Not a directory"),
        ("--data text.txt --width 1048576", 1, "this layout needs more than"),
        (
            "--data text.txt --trace missing/trace.json --ranks 2",
            1,
            "missing/trace.json: No such file",
        ),
        ("--data text.txt --ckpt text.txt --ranks 2", 1, "text.txt"),
        ("", 2, "data: name a text file"),
        ("--data text.txt --ranks 0", 2, "ranks: expected 1 to"),
        ("--data text.txt --batch 0", 2, "batch: expected 1 to"),
        ("--data text.txt --lr nan", 2, "`lr`: it is not a finite number"),
        ("--data text.txt --lr -1", 2, "lr: expected a finite number of at least 0"),
        ("--data text.txt --timeout 0", 2, "timeout: expected"),
        ("--data text.txt --heads 3", 2, "width: expected a multiple of the 3 heads, got 128"),
        ("--data text.txt --model gpt", 2, "model: unknown variant `gpt`"),
        ("--data text.txt --model mlp --width 3", 2, "gpt-tiny alone"),
        ("--data text.txt --compress topk:2", 2, "compress"),
        ("--data text.txt --ranks 3 --stages 2", 2, "a multiple of stages × tensor"),
        ("--data text.txt --ranks 11 --stages 11", 2, "11"),
        ("--data text.txt --ranks 3 --tensor 3", 2, "heads: expected a multiple of the 3"),
        ("--data text.txt --sync server", 2, "servers: expected fewer than the 1 ranks"),
        ("--data text.txt --ckpt-every 5", 2, "needs a ckpt folder"),
        ("--data text.txt --config typo.toml", 2, "did you mean `zero`?"),
    ] {
        place.assert_mistake(&format!("train {words}"), code, expected);
    }
}
