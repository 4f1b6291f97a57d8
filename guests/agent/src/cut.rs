//! Cutting results that are too long for the chat.

/// A result is never cut shorter than this.
const SHORTEST: usize = 512;
const NOTE_START: &str = "\n[Cut to fit: this is the start of a result of ";

/// Cuts the longest of the results to one length, so that all together fit in `room`. Returns how many.
pub fn to_fit(mut results: Vec<&mut String>, mut room: usize) -> usize {
    results.sort_by_key(|result| result.len());
    let (mut left, mut cut) = (results.len(), 0);
    for result in results {
        let share = (room / left).max(SHORTEST);
        cut += usize::from(to_length(result, share));
        (room, left) = (room.saturating_sub(result.len()), left - 1);
    }
    cut
}

fn to_length(result: &mut String, most: usize) -> bool {
    if result.len() <= most {
        return false;
    }
    // One that is cut again keeps the note that gives its real length.
    let note = match result.rfind(NOTE_START).filter(|at| result.len() - at < SHORTEST / 2) {
        Some(at) => result[at..].to_owned(),
        None => format!("{NOTE_START}{} bytes. Ask for less to see the rest.]", result.len()),
    };
    result.truncate(result.floor_char_boundary(most - note.len()));
    result.push_str(&note);
    true
}
