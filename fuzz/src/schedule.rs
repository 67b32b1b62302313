use dist_pipeline::{Schedule, ScheduleKind};

/// A schedule that is accepted can be written, read again, and played to its end.
pub(crate) fn parse(bytes: &[u8]) {
    let Ok(schedule) = String::from_utf8_lossy(bytes).parse::<Schedule>() else { return };
    assert_eq!(schedule.to_string().parse().as_ref(), Ok(&schedule));
    let simulation = schedule.simulate(|action| action.pass.unit_cost(), 0.0).unwrap();
    assert!(simulation.bubble >= 0.0 && !simulation.to_text(80).is_empty());
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let generated = ScheduleKind::ALL.iter().map(|&kind| Schedule::generate(kind, 2, 2, 2));
    let texts = generated.map(|schedule| schedule.unwrap().to_string());
    texts.chain(["\u{feff}0f0, 0b0 # one stage\r\n".into()]).map(String::into_bytes).collect()
}
