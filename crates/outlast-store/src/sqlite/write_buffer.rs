//! Writes to a file that are held back, so that neighbours can be joined.

use std::ffi::c_int;
use std::mem;

/// SQLite's own file layer takes less than 128 KiB at once.
const JOINED_BYTES_MAX: usize = 120 << 10;

/// Writes at an offset, or gives SQLite's code for why not.
pub type Sink<'a> = &'a mut dyn FnMut(i64, &[u8]) -> Result<(), c_int>;

#[derive(Default)]
pub struct WriteBuffer {
    joined: Stretch,
    /// The latest write waits apart, since SQLite writes a page and then the header in front of it.
    latest: Stretch,
}

#[derive(Default)]
struct Stretch {
    at: i64,
    bytes: Vec<u8>,
}

impl Stretch {
    fn join(&mut self, at: i64, bytes: &[u8], sink: Sink) -> Result<(), c_int> {
        if bytes.is_empty() {
            return Ok(());
        } else if at != self.at + self.bytes.len() as i64 || self.bytes.len() + bytes.len() > JOINED_BYTES_MAX
        {
            self.flush(sink)?;
            self.at = at;
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self, sink: Sink) -> Result<(), c_int> {
        let written = if self.bytes.is_empty() { Ok(()) } else { sink(self.at, &self.bytes) };
        self.bytes.clear();
        written
    }
}

/// After an error the buffer is empty, and the transaction must be given up.
impl WriteBuffer {
    pub fn write(&mut self, at: i64, bytes: &[u8], sink: Sink) -> Result<(), c_int> {
        let mut latest = mem::take(&mut self.latest);
        let goes_before = !latest.bytes.is_empty() && at + bytes.len() as i64 == latest.at;
        if goes_before {
            self.joined.join(at, bytes, sink)?;
        }
        self.joined.join(latest.at, &latest.bytes, sink)?;
        latest.bytes.clear();
        self.latest = latest;
        if goes_before { Ok(()) } else { self.latest.join(at, bytes, sink) }
    }

    pub fn flush(&mut self, sink: Sink) -> Result<(), c_int> {
        self.write(0, &[], sink)?;
        self.joined.flush(sink)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks that the file ends up as it would have, and gives the number of writes that reached it.
    fn check(writes: impl IntoIterator<Item = (usize, usize)>) -> usize {
        let (mut buffer, mut count) = (WriteBuffer::default(), 0);
        let (mut file, mut expected) = (vec![0; 1 << 18], vec![0; 1 << 18]);
        let mut sink = |at: i64, bytes: &[u8]| {
            assert!(bytes.len() < 128 << 10);
            file[at as usize..][..bytes.len()].copy_from_slice(bytes);
            count += 1;
            Ok(())
        };
        for (number, (at, length)) in writes.into_iter().enumerate() {
            expected[at..][..length].fill(number as u8 + 1);
            buffer.write(at as i64, &expected[at..][..length], &mut sink).unwrap();
        }
        buffer.flush(&mut sink).unwrap();
        assert!(file == expected);
        count
    }

    #[test]
    fn frames_are_joined_whichever_part_comes_first() {
        let frames = (0..40).map(|frame| [(32 + frame * 4120, 24), (56 + frame * 4120, 4096)]);
        assert_eq!(check(frames.clone().flatten()), 2);
        assert_eq!(check(frames.flat_map(|[header, page]| [page, header])), 2);
    }

    #[test]
    fn writes_that_overlap_keep_their_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            check((0..50).map(|_| (rng.usize(..12), rng.usize(1..4))));
        }
    }
}
