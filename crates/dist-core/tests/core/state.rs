use dist_core::state::{Piece, Placement, Restore, Snapshot};

fn piece(offset: [usize; 2], shape: [usize; 2]) -> Placement {
    Placement::Piece(Piece { offset: offset.into(), shape: shape.into(), range: None })
}

#[test]
fn nested_names_and_pieces_come_back() {
    let mut snapshot = Snapshot::default();
    let saved = snapshot.nest("adam", |to| {
        to.value("step", &7u64)?;
        to.tensor("m", &[2, 2], piece([0, 0], [2, 1]), &[1.0f32, 3.0])?;
        to.tensor("m", &[2, 2], piece([0, 1], [2, 1]), vec![2.0f32, 4.0])
    });
    saved.unwrap();
    assert_eq!(snapshot.values().collect::<Vec<_>>(), [("adam.step", "7")]);
    let (from, mut column) = (Restore::new(&snapshot).nest("adam"), [0.0f32; 2]);
    from.tensor("m", &[2, 2], &piece([0, 1], [2, 1]), &mut column).unwrap();
    assert_eq!((from.value::<u64>("step").unwrap(), column), (7, [2.0, 4.0]));
}

#[test]
fn a_run_of_a_part_comes_back_and_one_that_passes_its_end_does_not() {
    let run =
        |range| Placement::Piece(Piece { offset: vec![0], shape: vec![6], range: Some(range) });
    let mut snapshot = Snapshot::default();
    snapshot.tensor("whole", &[6], Placement::Replicated, &[0u32, 1, 2, 3, 4, 5]).unwrap();
    snapshot.tensor("shard", &[6], run(2..5), &[2u32, 3, 4]).unwrap();
    let mut values = [0u32; 2];
    for name in ["whole", "shard"] {
        Restore::new(&snapshot).tensor(name, &[6], &run(3..5), &mut values).unwrap();
        assert_eq!(values, [3, 4]);
    }
    assert!(Restore::new(&snapshot).tensor("shard", &[6], &run(4..6), &mut values).is_err());
}

#[test]
fn mistakes_name_the_tensor() {
    let mut snapshot = Snapshot::default();
    snapshot.tensor("w", &[2], Placement::Replicated, &[1u8, 2]).unwrap();
    let errors = [
        snapshot.tensor("w", &[2], Placement::Replicated, &[1u8, 2]),
        snapshot.tensor("v", &[3], Placement::Replicated, &[1u8, 2]),
        snapshot.tensor("p", &[2, 2], piece([1, 0], [2, 1]), &[1u8, 2]),
        Restore::new(&snapshot).tensor("w", &[2], &Placement::Replicated, &mut [0i8; 2]),
        Restore::new(&snapshot).tensor("x", &[2], &Placement::Replicated, &mut [0u8; 2]),
    ];
    let expected = [
        "`w`: the name is already taken",
        "`v`: expected 3, got 2",
        "not inside [2, 2]",
        "`w`: expected i8[2], got u8[2]",
        "`x`: the saved state has none",
    ];
    for (error, expected) in errors.into_iter().zip(expected) {
        let error = error.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
