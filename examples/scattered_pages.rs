//! Moves 100,000 scattered pages into another worker's memory with one call, which also tells that
//! worker when they are all there.

use std::{error::Error, time::Instant};

use ucrux::ucp::{Access, CompletionQueue, Context, Envelope, Page, Worker};

const PAGES: usize = 100_000;
const PAGE_LEN: usize = 1024;
const ARRIVED: u64 = 1;

/// Where a page goes: a shuffle, since 7919 and `PAGES` have no factor in common.
fn place(page: usize) -> usize {
    page * 7919 % PAGES * PAGE_LEN
}

fn main() -> Result<(), Box<dyn Error>> {
    // The two workers would usually be in two processes, and trade the address and the key.
    let context = Context::new(&ucrux::builder().build()?)?;
    let (sender, receiver) = (Worker::new(&context)?, Worker::new(&context)?);
    let cache = context.allocate(PAGES * PAGE_LEN, Access::WRITE)?;
    let endpoint = sender.connect(&receiver.address())?;
    let key = endpoint.unpack_key(&cache.pack_key())?;

    let mut bytes = vec![0; PAGES * PAGE_LEN];
    let mut pages = Vec::new();
    for (page, bytes) in bytes.chunks_mut(PAGE_LEN).enumerate() {
        bytes[..8].copy_from_slice(&(page as u64).to_le_bytes());
        pages.push(Page::new(page * PAGE_LEN, place(page) as u64, PAGE_LEN));
    }

    let (queue, started) = (CompletionQueue::new(2), Instant::now());
    receiver.recv(ARRIVED, Vec::new(), queue.notify(0))?;
    let (notice, on_failure) = (Envelope::tagged(ARRIVED), queue.notify(0).errors_only());
    endpoint.put_pages(bytes, key.at(0), pages, Some(notice), on_failure)?;
    loop {
        match queue.pop() {
            Some(completion) => break completion.result?,
            None => sender.progress() + receiver.progress(),
        };
    }
    println!("{PAGES} pages arrived in {:?}", started.elapsed());

    for page in 0..PAGES {
        let mut number = [0; 8];
        cache.read(place(page), &mut number)?;
        assert_eq!(u64::from_le_bytes(number), page as u64);
    }
    println!("{}", endpoint.paths());
    Ok(())
}
