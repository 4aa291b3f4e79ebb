/* SPDX-License-Identifier: GPL-2.0-only */
/* Reads the fields that pktrace/subsystems/ declares, for a followed packet. The collector resolves their paths. */
#pragma once

#include "kernel.h"
#include "log.h"

/* What paths start from: the arguments, then the skb. */
struct roots { u64 value[MAX_EVIDENCE_ARGUMENTS + 1]; };

INLINE struct path *path_at(u64 index)
{
	return &shared.paths[opaque(index) & (MAX_PATHS - 1)];
}

/* The address of the field, or 0 if a pointer on the way is NULL. */
GLOBAL long follow_path(u64 address, u64 index)
{
	struct path *path = path_at(index);

#pragma nounroll
	for (u64 step = 0; step < MAX_PATH_POINTERS && step < path->pointer_count && address; step++) {
		u32 pointer = path->pointers[at_most(step, MAX_PATH_POINTERS - 1)];

		address = PEEK(u64, address + (pointer & ~POINTER_HAS_FLAGS));
		if (pointer & POINTER_HAS_FLAGS)
			address &= ~7ULL;
	}
	return address ? address + path->offset : 0;
}

/* Into the log's body at `at`. False if the field cannot be read. */
GLOBAL int read_path(struct log *log, u64 at, u64 root, u64 index)
{
	if (!log)
		return false;
	struct path *path = path_at(index);
	u64 address = follow_path(root, index), size = at_most(path->size, MAX_EVIDENCE_SIZE);
	void *to = log->body + at_most(at, HEADERS_AT);

	if (path->flags & PATH_OF_ARGUMENT)
		return !bpf_probe_read_kernel(to, at_most(size, sizeof(root)), &root);
	if (path->flags & PATH_STRING)
		return bpf_probe_read_kernel_str(to, size, (void *)address) > 0;
	return !bpf_probe_read_kernel(to, size, (void *)address);
}

/* Returns the next evidence of the same function. */
GLOBAL int note_evidence(struct log *log, struct roots *roots, u64 number)
{
	if (!log || !roots)
		return 0;
	struct evidence *evidence = &shared.evidence[opaque(number) & (MAX_EVIDENCE - 1)];
	u64 size = at_most(evidence->size, MAX_EVIDENCE_SIZE);
	u32 readable = 0;

	if (log->event.notes_size + sizeof(struct evidence_note) + size > NOTES_SIZE)
		send_part(log);
	struct evidence_note *note = ADD_NOTE(log, evidence_note, NOTE_EVIDENCE);
	u64 at = NOTES_AT + at_most(log->event.notes_size, NOTES_SIZE);

	copy_from(log->body + at, size, 0);	/* a read that fails leaves zeros */
#pragma nounroll
	for (u64 field = 0; field < MAX_EVIDENCE_FIELDS && field < evidence->path_count; field++) {
		struct path *path = path_at(evidence->first_path + field);
		u64 root = roots->value[opaque(path->root) & MAX_EVIDENCE_ARGUMENTS];

		readable |= read_path(log, at, root, evidence->first_path + field) << field;
		at += path->size;
	}
	if (evidence->asks)
		log->event.flags |= PACKET_ASKS;
	log->at_risk |= evidence->silent;
	note->number = number;
	note->readable = readable;
	note->note.words += size / 8;
	log->event.notes_size += size;
	return evidence->next;
}

INLINE void record_evidence(struct log *log, struct roots *roots, u32 number)
{
#pragma nounroll
	for (int count = 0; count < MAX_EVIDENCE_AT_ONCE && number; count++)
		number = note_evidence(log, roots, number);
}

GLOBAL int note_result(struct log *log, u32 hop, u64 value)
{
	if (!log)
		return 0;
	struct result_note *note = ADD_NOTE(log, result_note, NOTE_RESULT);

	note->hop = hop;
	note->value = value;
	return 0;
}
