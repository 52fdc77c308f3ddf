"""Counting and encoding the words of UTF-8 text, without the GIL. Words are split as `str.split` splits them."""

import numpy as np

from lmkit.data.readers.text import count_lines

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free, malloc, qsort, realloc
from libc.string cimport memcmp, memcpy, memset

cdef extern from *:
    void __builtin_prefetch(const void*) noexcept nogil

cdef enum:
    WINDOW = 256  # the bytes of text scanned at a time; the hash slots of their words are prefetched together
    LETTER = 0
    SPACE = 1
    MAYBE_SPACE = 2  # a byte that starts some non-ASCII white space characters

cdef uint8_t KIND[256]
for _byte in range(256):
    KIND[_byte] = SPACE if _byte < 128 and chr(_byte).isspace() else LETTER
for _byte in (0xC2, 0xE1, 0xE2, 0xE3):
    KIND[_byte] = MAYBE_SPACE

cdef uint64_t FIRST_BYTES[9]  # entry n is a bit mask for the first n bytes of a uint64
for _count in range(9):
    memset(&FIRST_BYTES[_count], 0xFF, _count)

cdef struct Reader:
    const uint8_t* word  # the start of the word that is being read
    const uint8_t* at
    const uint8_t* end

cdef struct Word:
    const uint8_t* start
    int64_t length
    uint64_t head  # the word's first 8 bytes, which for most words is the whole word
    uint64_t hash

cdef struct Slot:
    uint64_t head
    uint32_t hash
    uint32_t length  # 0 in an empty slot
    int64_t offset  # where the word's bytes start in the arena, the buffer that holds all words
    int64_t value

cdef struct Ranked:
    const uint8_t* start
    int64_t length
    int64_t value


cdef int by_falling_value(const void* first, const void* second) noexcept nogil:
    """Compare two words for qsort: the higher value first, and then by bytes, which in UTF-8 is by code point."""
    cdef const Ranked* a = <const Ranked*>first
    cdef const Ranked* b = <const Ranked*>second
    if a.value != b.value:
        return -1 if a.value > b.value else 1
    return memcmp(a.start, b.start, min(a.length, b.length)) or (a.length > b.length) - (a.length < b.length)


cdef inline int space_width(const uint8_t* at, const uint8_t* end) noexcept nogil:
    """Return the length in bytes of the white space character at `at`, or 0 if there is none."""
    cdef uint32_t code
    if KIND[at[0]] != MAYBE_SPACE:
        return KIND[at[0]]
    if at[0] == 0xC2:
        return 2 if end - at >= 2 and (at[1] == 0x85 or at[1] == 0xA0) else 0
    if end - at < 3 or at[1] >> 6 != 2 or at[2] >> 6 != 2:  # an incomplete character, which a line feed may follow
        return 0
    code = (at[0] & 0x0F) << 12 | (at[1] & 0x3F) << 6 | (at[2] & 0x3F)
    if 0x2000 <= code <= 0x200A or code in (0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000):
        return 3
    return 0


cdef inline Word word_at(const uint8_t* start, int64_t length, const uint8_t* end) noexcept nogil:
    """Return the word of `length` bytes at `start`, with its hash. Memory may be read up to `end`."""
    cdef uint64_t head = 0, part, mixed
    cdef int64_t place = 8
    if end - start >= 8:
        memcpy(&head, start, 8)
        head &= FIRST_BYTES[min(length, 8)]
    else:
        memcpy(&head, start, length)
    mixed = head
    while place < length:
        memcpy(&part, start + min(place, length - 8), 8)
        mixed = (mixed ^ (mixed >> 29)) * 0xD6E8FEB86659FD93ULL + part
        place += 8
    return Word(start, length, head, (mixed ^ (mixed >> 29)) * 0x9E3779B97F4A7C15ULL >> 32)


@cython.final
cdef class WordTable:
    """A hash table from words to counts or ids. Only `encode` may be called from several threads at once."""

    cdef object memory  # the array that holds the slots; numpy asks for huge pages, which speed up lookups
    cdef Slot* slots
    cdef uint8_t* arena
    cdef int64_t capacity, used, arena_capacity, arena_used

    def __cinit__(self, values=None):
        cdef bytes raw
        cdef const uint8_t* start
        self.resize(1 << max(12, (2 * len(values or {})).bit_length()))
        for symbol, value in (values or {}).items():
            raw = symbol.encode()
            start = raw
            if raw:
                self.insert(word_at(start, len(raw), start + len(raw))).value = value

    def __dealloc__(self):
        free(self.arena)

    cdef int resize(self, int64_t capacity) except -1 with gil:
        memory = np.zeros(capacity * sizeof(Slot), np.uint8)
        cdef uint8_t[::1] view = memory
        cdef Slot* slots = <Slot*>&view[0]
        cdef int64_t old, new
        for old in range(self.capacity):
            if self.slots[old].length:
                new = self.slots[old].hash & (capacity - 1)
                while slots[new].length:
                    new = (new + 1) & (capacity - 1)
                slots[new] = self.slots[old]
        self.memory, self.slots, self.capacity = memory, slots, capacity
        return 0

    cdef inline Slot* find(self, Word word) noexcept nogil:
        """Return the word's slot, or the empty slot where it belongs. Collisions are resolved by linear probing."""
        cdef int64_t index = word.hash & (self.capacity - 1)
        cdef Slot* slot = &self.slots[index]
        while slot.length and not (
            slot.head == word.head
            and slot.length == word.length
            and (word.length <= 8 or memcmp(self.arena + slot.offset + 8, word.start + 8, word.length - 8) == 0)
        ):
            index = (index + 1) & (self.capacity - 1)
            slot = &self.slots[index]
        return slot

    cdef inline Slot* insert(self, Word word) except NULL nogil:
        cdef Slot* slot = self.find(word)
        return slot if slot.length else self.fill(slot, word)

    cdef Slot* fill(self, Slot* slot, Word word) except NULL nogil:
        cdef uint8_t* arena
        if word.length >> 32:
            with gil:
                raise ValueError("a word is over 4 GiB long")
        if 2 * self.used >= self.capacity:
            self.resize(2 * self.capacity)
            slot = self.find(word)
        if self.arena_used + word.length > self.arena_capacity:
            arena = <uint8_t*>realloc(self.arena, 2 * (self.arena_used + word.length))
            if arena == NULL:
                with gil:
                    raise MemoryError()
            self.arena, self.arena_capacity = arena, 2 * (self.arena_used + word.length)
        memcpy(self.arena + self.arena_used, word.start, word.length)
        slot[0] = Slot(word.head, <uint32_t>word.hash, <uint32_t>word.length, self.arena_used, 0)
        self.arena_used += word.length
        self.used += 1
        return slot

    cdef inline int read_ahead(self, Reader* text, Word* words) noexcept nogil:
        """Write the words that end in the next WINDOW bytes into `words`, and return their number.

        A line feed is written as a word of length 0.
        """
        cdef int places[WINDOW]
        cdef int size = min(text.end - text.at, WINDOW), found = 0, count = 0, index, width
        cdef const uint8_t* at
        for index in range(size):  # has no branch, since the CPU cannot predict the lengths of words
            places[found] = index
            found += KIND[text.at[index]] != LETTER
        for index in range(found):
            at = text.at + places[index]
            width = space_width(at, text.end)
            if width:
                if at > text.word:
                    words[count] = word_at(text.word, at - text.word, text.end)
                    __builtin_prefetch(&self.slots[words[count].hash & (self.capacity - 1)])
                    count += 1
                words[count].length = 0
                count += at[0] == 10
                text.word = at + width
        text.at += size
        if text.at == text.end > text.word:
            words[count] = word_at(text.word, text.end - text.word, text.end)
            count += 1
        return count

    def count(self, bytes text not None):
        """Add one to the value of each word in the text."""
        cdef const uint8_t* start = text
        cdef Reader reader = Reader(start, start, start + len(text))
        cdef Word words[WINDOW + 2]
        cdef Slot* slot
        cdef int index
        with nogil:
            while reader.at < reader.end:
                for index in range(self.read_ahead(&reader, words)):
                    if words[index].length:
                        slot = self.insert(words[index])
                        slot.value += 1

    def merge(self, WordTable other not None):
        """Add the other table's values to this one's."""
        cdef int64_t index
        cdef const uint8_t* start
        cdef Slot* slot
        if other is self:
            raise ValueError("a table cannot be merged into itself")
        while self.capacity < other.capacity:  # filling a smaller table in hash order would pile up collisions
            self.resize(2 * self.capacity)
        for index in range(other.capacity):
            if other.slots[index].length:
                start = other.arena + other.slots[index].offset
                slot = self.insert(word_at(start, other.slots[index].length, other.arena + other.arena_used))
                slot.value += other.slots[index].value

    def to_dict(self):
        """Return a dict from each word to its value, the highest value first."""
        cdef Ranked* ranked = <Ranked*>malloc((self.used + 1) * sizeof(Ranked))
        cdef int64_t index, count = 0
        cdef Slot* slot
        if ranked == NULL:
            raise MemoryError()
        try:
            for index in range(self.capacity):
                slot = &self.slots[index]
                if slot.length:
                    ranked[count] = Ranked(self.arena + slot.offset, slot.length, slot.value)
                    count += 1
            qsort(ranked, count, sizeof(Ranked), by_falling_value)
            words = {}
            for index in range(count):
                words[(<char*>ranked[index].start)[:ranked[index].length].decode("utf-8")] = ranked[index].value
            return words
        finally:
            free(ranked)

    def encode(self, bytes text not None, int32_t unk, int32_t eos):
        """Encode lines that each end in a line feed, which becomes `eos`.

        Returns the ids [tokens], the number of ids of each line [lines], and the number of words that became `unk`.
        """
        if text and not text.endswith(b"\n"):
            raise ValueError("the text must end in a line feed")
        cdef int64_t lines = count_lines(text), count = 0, line = 0, line_start = 0, unknown = 0
        all_ids, all_sizes = np.empty(len(text) // 2 + lines, np.int32), np.empty(lines, np.int32)
        cdef int32_t[::1] ids = all_ids, sizes = all_sizes
        cdef const uint8_t* start = text
        cdef Reader reader = Reader(start, start, start + len(text))
        cdef Word words[WINDOW + 2]
        cdef Slot* slot
        cdef int index
        with nogil:
            while reader.at < reader.end:
                for index in range(self.read_ahead(&reader, words)):
                    if words[index].length:
                        slot = self.find(words[index])
                        ids[count] = <int32_t>slot.value if slot.length else unk
                        unknown += slot.length == 0
                    else:
                        ids[count] = eos
                        sizes[line] = <int32_t>(count + 1 - line_start)
                        line, line_start = line + 1, count + 1
                    count += 1
        return all_ids[:count], all_sizes, unknown
