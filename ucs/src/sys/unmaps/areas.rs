//! The kernel's list of the process's virtual memory areas.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
};

use super::Unwatchable;

/// Checks that `range` is all private, anonymous memory. Any other can lose its pages to a change in
/// its file, which even another process can make.
pub fn check_private_and_anonymous(range: Range<usize>) -> Result<(), Unwatchable> {
    private_areas(range).map(drop)
}

/// Whether `range` is exactly one private, anonymous area.
pub fn is_whole_area(range: Range<usize>) -> bool {
    private_areas(range.clone()).is_ok_and(|areas| areas.first() == Some(&range))
}

/// The private, anonymous area that holds `address`.
pub fn area_around(address: usize) -> Option<Range<usize>> {
    all_private_areas()?.find(|it| it.contains(&address))
}

/// The areas that make up `range`, if they are all private and anonymous.
pub(super) fn private_areas(range: Range<usize>) -> Result<Vec<Range<usize>>, Unwatchable> {
    find(
        all_private_areas().ok_or(Unwatchable::MapsUnreadable)?,
        range,
    )
    .ok_or(Unwatchable::Memory)
}

/// Every private, anonymous area, the lowest first.
pub(super) fn all_private_areas() -> Option<impl Iterator<Item = Range<usize>>> {
    Some(parse(BufReader::new(File::open("/proc/self/maps").ok()?)))
}

fn parse(maps: impl BufRead) -> impl Iterator<Item = Range<usize>> {
    maps.split(b'\n').map_while(Result::ok).filter_map(|line| {
        // The addresses, the rights, the offset, the device and the inode. A name need not be text.
        let mut words = line.split(u8::is_ascii_whitespace);
        let (start, end) = str::from_utf8(words.next()?).ok()?.split_once('-')?;
        let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).ok());
        let is_private = words.next()?.ends_with(b"p");
        let has_no_file = words.nth(1)? == b"00:00" && words.next()? == b"0";
        (is_private && has_no_file).then_some(start?..end?)
    })
}

fn find(
    mut all: impl Iterator<Item = Range<usize>>,
    mut range: Range<usize>,
) -> Option<Vec<Range<usize>>> {
    let mut areas = Vec::new();
    while !range.is_empty() {
        let area = all
            .find(|it| it.end > range.start)
            .filter(|it| it.start <= range.start)?;
        range.start = area.end;
        areas.push(area);
    }
    Some(areas)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_anonymous_areas_without_a_gap_are_found() {
        let maps = b"1000-2000 rw-p 00000000 fe:00 77     /a file\xff\n\
                     2000-4000 rw-p 00000000 00:00 0      [heap]\n\
                     4000-5000 rw-p 00000000 00:00 0\n\
                     6000-7000 rw-p 00000000 00:00 0 \n\
                     7000-8000 rw-s 00000000 00:01 0      /SYSV00000000 (deleted)\n";
        let find = |range| find(parse(&maps[..]), range);
        let both = vec![0x2000..0x4000, 0x4000..0x5000];
        assert_eq!(find(0x3000..0x5000), Some(both));
        for refused in [
            0x1000..0x3000,
            0x4000..0x7000,
            0x7000..0x8000,
            0x8000..0x9000,
        ] {
            assert_eq!(find(refused), None);
        }
    }
}
