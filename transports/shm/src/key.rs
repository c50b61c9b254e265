//! The transport's part of a remote key: two words, whose first has the kind in its top two bits.

use ucrux_uct::Remote;

const OF_FILE: u64 = 1 << 62;
const PRIVATE: u64 = 2 << 62;

#[derive(Clone, Copy)]
pub(crate) enum Key {
    /// The offset and secret of a label in the arena, which the bytes follow.
    Allocated([u64; 2]),
    /// The same for a label that names the file with the bytes.
    OfFile([u64; 2]),
    /// The slot and serial of a record in the table of loans.
    Private([u64; 2]),
}

impl Key {
    #[inline]
    pub(crate) fn of(remote: Remote<'_>) -> Self {
        match remote.key_words() {
            words @ [..OF_FILE, _] => Self::Allocated(words),
            [first @ ..PRIVATE, second] => Self::OfFile([first - OF_FILE, second]),
            [first, second] => Self::Private([first - PRIVATE, second]),
        }
    }

    pub(crate) fn pack(self, out: &mut Vec<u8>) {
        let words = match self {
            Self::Allocated(words) => words,
            Self::OfFile([first, second]) => [first | OF_FILE, second],
            Self::Private([first, second]) => [first | PRIVATE, second],
        };
        out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    }
}
