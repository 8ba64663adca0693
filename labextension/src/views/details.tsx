/** All of the selected cell or record, and what can be done about it. */

import { closeIcon } from '@jupyterlab/ui-components';
import React from 'react';

import * as actions from '../actions';
import type { AuditRecord } from '../api';
import type { Focus } from '../focus';
import type { Kernel } from '../kernel';
import type { Item } from '../layout';
import { headingOf } from '../records';
import { clock, inert } from '../text';
import type { Trail } from '../trail';
import { offerFor } from './list';
import type { Shell } from './panel';
import { Alert, IconButton, useAnswer } from './parts';

const UNLISTED = new Set([
  'v',
  'seq',
  'time',
  'type',
  'cell',
  'source',
  'prev',
  'tag',
  'hash',
  'code',
  'clipped',
]);

function Fields({ record }: { record: AuditRecord }): React.JSX.Element {
  const fields = Object.entries(record).filter(([name, value]) => !UNLISTED.has(name) && value !== null);
  return (
    <dl>
      {fields.map(([name, value]) => (
        <React.Fragment key={name}>
          <dt>{inert(name)}</dt>
          <dd>{inert(value)}</dd>
        </React.Fragment>
      ))}
      <dt>seen by</dt>
      <dd>{record.source === 'host' ? 'the host' : 'the guest, which could lie'}</dd>
    </dl>
  );
}

export function Details(props: {
  item: Item;
  focus: Focus;
  kernel: Kernel;
  trail: Trail;
  shell: Shell;
}): React.JSX.Element {
  const { item, focus, kernel, trail, shell } = props;
  const { group } = item;
  const { cell, cell_id: cellId } = group;
  const row = item.row < 0 ? undefined : trail.row(group, item.row);
  const seq = item.row < 0 ? (group.start ?? group.first) : row?.seq;
  // A row is fetched again only if the list has less than all of it.
  const { answer, error } = useAnswer(`${kernel.id} ${seq}`, async () =>
    seq === undefined || (row && !row.clipped) ? row : kernel.api.record(kernel.id, seq),
  );
  const record = answer ?? row;
  const rule = offerFor(kernel, row);
  const button = (label: string, act: () => unknown) => (
    <button className="jp-Sandbox-link" onClick={act}>
      {label}
    </button>
  );
  return (
    <section className="jp-Sandbox-details" aria-label="Details">
      <div className="jp-Sandbox-bar">
        <h2>{row ? `Record ${row.seq.toLocaleString()}` : headingOf(group)}</h2>
        <span className="jp-Sandbox-name">{clock(row?.time ?? group.time)}</span>
        <IconButton icon={closeIcon} label="Close the details" onClick={() => focus.select(null)} />
      </div>
      <div className="jp-Sandbox-links">
        {rule && button('Allow…', () => actions.allow(kernel, rule))}
        {cell !== null &&
          group.counts.files &&
          button('Review or undo changes…', () => actions.reviewChanges(kernel, cell))}
        {cellId &&
          (!focus.picked || focus.picked.log.contents_path) &&
          button('Go to cell', () => shell.goTo(cellId))}
      </div>
      <div className="jp-Sandbox-fields" tabIndex={0}>
        {error && <Alert tone="denied">{error}</Alert>}
        {typeof record?.code === 'string' && <pre>{inert(record.code, '\n\t')}</pre>}
        {record && (row || cell === null) && <Fields record={record} />}
        {Boolean(answer?.clipped) && <p className="jp-Sandbox-quiet">Shortened. The export has all of it.</p>}
      </div>
    </section>
  );
}
