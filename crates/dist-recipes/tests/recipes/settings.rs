use dist_core::Result;
use dist_recipes::{Config, Model, Settings};

use crate::assert_fails;

fn read(bytes: impl AsRef<[u8]>) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Settings::default().with_file(file.path())?.into_config()
}

#[test]
fn a_file_gives_the_same_run_however_it_was_typed() {
    let tidy = read(
        "data = 'Plays'\nmodel = 'cnn'\nmicro-batch = 2\nlr = 1.0\n[scaler]\ngrowth-interval = 5\n",
    )
    .unwrap();
    assert_eq!(
        (tidy.model, tidy.train.micro_batch, tidy.train.scaler.growth_interval),
        (Model::Cnn, 2, 5)
    );
    assert_eq!(tidy.data.to_str(), Some("Plays"));
    let typed = "\u{feff}Data = \"Plays\"\r\nMODEL = 'CNN'\r\nmicro_batch = 2 # two\r\nlr = 1\r\n[Scaler]\r\nGrowth_Interval = 5";
    assert_eq!(read(typed).unwrap(), tidy);
    assert_eq!(
        read(Vec::from_iter(typed.encode_utf16().flat_map(u16::to_le_bytes))).unwrap(),
        tidy
    );
}

#[test]
fn groups_may_be_typed_as_loosely_and_their_patterns_keep_their_case() {
    let tidy =
        "freeze = ['LayerNorm']\n[[groups]]\npaths = ['Head']\nlr-factor = 2.0\noptimizer = 'sgd'";
    let typed =
        "Freeze = 'LayerNorm'\n[[Groups]]\nPaths = 'Head'\nLR_factor = 2\noptimizer = 'SGD'";
    let config = read(typed).unwrap();
    assert_eq!(config, read(tidy).unwrap());
    assert_eq!([&config.freeze[0], &config.train.groups[0].paths[0]], ["LayerNorm", "Head"]);
}

#[test]
fn mistakes_name_their_key_or_line() {
    for (text, expected) in [
        ("stpes = 5", "`stpes`: no such key; did you mean `steps`?"),
        ("micro-batch = -1", "micro-batch: invalid value: integer `-1`"),
        ("precision = 'f8'", "expected f32, bf16 or f16"),
        ("dropout = nan", "`dropout`: it is not a finite number"),
        ("steps = 1\nSteps = 2", "`steps`: it is given twice"),
        ("steps = 1\nmodel = cnn", "line 2"),
        (
            "[scaler]\nmin-scael = 1",
            "`scaler.min-scael`: no such key; did you mean `scaler.min-scale`?",
        ),
        ("[scaler]\nsteps = 1", "did you mean `steps`, above the tables?"),
        (
            "[[groups]]\nlr-facter = 1",
            "`groups.lr-facter`: no such key; did you mean `groups.lr-factor`?",
        ),
        ("[[groups]]\nlr-factor = inf", "`groups.lr-factor`: it is not a finite number"),
        ("warmup = 1", "did you mean `warmup-steps`?"),
    ] {
        assert_fails(read(text), expected);
    }
    assert_fails(read("#".repeat(2 << 20)), "at most 1 MiB");
}
