//! Which blocks of a pack may hold a term. Terms are spread over pages, so that a search reads one
//! page for each, however large the pack is.
//!
//! A page is a sorted list of numbers, `slot * blocks + block`, stored as Rice-coded gaps.

use std::ops::Range;

use crate::search::Term;

/// A block that lacks a term seems to have it once in so many times.
const MISTAKE_ODDS: u64 = 256;
const RICE_BITS: u32 = 7;
/// About 4 KiB.
const ENTRIES_PER_PAGE: u64 = 3400;

#[derive(Clone, Copy)]
pub struct Shape {
    pub pages: u64,
    pub blocks: u64,
}

impl Shape {
    /// The term's page, and the numbers that stand for it there.
    pub fn place(self, term: Term) -> (u64, Range<u64>) {
        let slots = (ENTRIES_PER_PAGE * MISTAKE_ODDS).div_ceil(self.blocks);
        let scaled = u64::from(term) * self.pages;
        let slot = ((scaled & 0xffff_ffff) * slots) >> 32;
        (scaled >> 32, slot * self.blocks..(slot + 1) * self.blocks)
    }

    /// Whether each block may hold the term, given its page.
    pub fn look_up(self, term: Term, page: &[u8]) -> Vec<bool> {
        let (wanted, mut found) = (self.place(term).1, vec![false; self.blocks as usize]);
        let mut bits = (0..8 * page.len()).map(|at| page[at / 8] >> (at % 8) & 1);
        let mut number = 0;
        while let Some(high) = bits.position(|bit| bit == 1) {
            let low = (0..RICE_BITS).zip(&mut bits).map(|(shift, bit)| u64::from(bit) << shift);
            number += ((high as u64) << RICE_BITS) + low.sum::<u64>();
            if number >= wanted.end {
                break;
            } else if number >= wanted.start {
                found[(number - wanted.start) as usize] = true;
            }
        }
        found
    }
}

/// Gives `each` the pages for blocks with these terms, sorted within each block.
pub fn build(blocks: &[Vec<Term>], mut each: impl FnMut(&[u8])) {
    let entries: usize = blocks.iter().map(Vec::len).sum();
    let pages = (entries as u64).div_ceil(ENTRIES_PER_PAGE).max(1);
    let shape = Shape { pages, blocks: blocks.len() as u64 };
    let mut left: Vec<_> = blocks.iter().map(|terms| terms.iter().peekable()).collect();
    let (mut numbers, mut page) = (Vec::new(), Vec::new());
    for number in 0..pages {
        for (block, terms) in (0..).zip(&mut left) {
            while let Some(&term) = terms.next_if(|&&term| shape.place(term).0 == number) {
                numbers.push(shape.place(term).1.start + block);
            }
        }
        numbers.sort_unstable();
        numbers.dedup();
        let (mut last, mut bit) = (0, 0);
        page.clear();
        for number in numbers.drain(..) {
            let gap = number - std::mem::replace(&mut last, number);
            bit += (gap >> RICE_BITS) as usize;
            // A one ends the run of zeros, and the low bits fill the byte.
            let code = (u16::from((gap as u8) << 1 | 1) << (bit % 8)).to_le_bytes();
            page.resize(bit / 8 + 2, 0);
            (page[bit / 8], page[bit / 8 + 1]) = (page[bit / 8] | code[0], code[1]);
            bit += 1 + RICE_BITS as usize;
        }
        each(&page);
    }
}
