//! A split-block Bloom filter. Implemented here because its bytes are part of the storage format.

/// With 8 bits set per key in one 32-byte block, the false positive rate is about 0.1%. Each false
/// positive costs a read, and a week of keys can fill dozens of filters.
const BITS_PER_KEY: usize = 16;

type Block = [u32; 8];

pub struct BloomFilter(Box<[Block]>);

/// The block and bit positions of a hash. The hash is already uniform, so its bits are used
/// directly.
pub struct Probe {
    block_selector: u32,
    bits: Block,
}

impl Probe {
    pub fn new(hash: u128) -> Self {
        let bits = std::array::from_fn(|word| 1 << ((hash >> (32 + 5 * word)) & 31));
        Self { block_selector: hash as u32, bits }
    }

    fn get_block_index(&self, block_count: usize) -> usize {
        ((u64::from(self.block_selector) * block_count as u64) >> 32) as usize
    }
}

impl BloomFilter {
    pub fn from_hashes(hashes: impl ExactSizeIterator<Item = u128>) -> Self {
        let mut blocks = vec![[0; 8]; hashes.len() * BITS_PER_KEY / 256 + 1];
        for probe in hashes.map(Probe::new) {
            let index = probe.get_block_index(blocks.len());
            blocks[index].iter_mut().zip(probe.bits).for_each(|(word, bit)| *word |= bit);
        }
        Self(blocks.into())
    }

    pub fn may_contain(&self, probe: &Probe) -> bool {
        self.0.get(probe.get_block_index(self.0.len())).is_none_or(|block| {
            block
                .iter()
                .zip(probe.bits)
                .fold(0, |missing_bits, (word, bit)| missing_bits | (bit & !word))
                == 0
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let blocks = bytes.as_chunks::<4>().0.as_chunks::<8>().0;
        Self(blocks.iter().map(|block| block.map(u32::from_le_bytes)).collect())
    }
}
