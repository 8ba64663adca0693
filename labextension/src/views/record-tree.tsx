/** The audit log as a tree of cells and their rows. Only what is in view is rendered or fetched. */

import { caretDownIcon, caretRightIcon, fileIcon, LabIcon } from '@jupyterlab/ui-components';
import React, { useEffect, useLayoutEffect, useRef, useState } from 'react';

import * as actions from '../actions';
import type { AuditRecord, Group } from '../api-types';
import type { AppActions } from '../app-actions';
import { timeOfDay, counted } from '../format';
import { blockedIcon, commandIcon, eventIcon, networkIcon, warningIcon } from '../icons';
import type { KernelModel } from '../kernel-model';
import { Item, MAX_ROWS, Position } from '../list-layout';
import type { LogCache } from '../log-cache';
import { NotebookAdapter } from '../notebook-adapter';
import type { PanelModel } from '../panel-model';
import { headingOf, lineOf, outcomeOf, countLabels, titleOf } from '../record-labels';
import { CountList } from './components';

const OVERSCAN = 200; // Pixels rendered beyond each edge.
const SCROLL_PAUSE = 40; // Milliseconds. Rows that are only scrolled past are not fetched.
const ICONS = new Map<string, LabIcon>([
  ['file', fileIcon],
  ['exec', commandIcon],
  ['net', networkIcon],
  ['limit', warningIcon],
  ['output', warningIcon],
]);

const idOf = (position: Position) => `jp-sandbox-item-${position.first}-${position.row + 1}`;

/** Gives the rule to offer for a blocked record, or null if it is already allowed or no sandbox runs. */
export function offerFor(kernel: KernelModel, record: AuditRecord | undefined): string | null {
  const rule = record?.allow_rule;
  return rule && kernel.status && !kernel.status.allow_hosts.includes(rule) ? rule : null;
}

/** Whether `group` is a cell, and there is a notebook in which to look for it. */
export function canGoTo({ picked, session }: PanelModel, group: Group): boolean {
  return (
    group.cell !== null && (picked ? Boolean(picked.log.contents_path) : session instanceof NotebookAdapter)
  );
}

function Heading(props: { item: Item; running: boolean; toggle: () => void }): React.JSX.Element {
  const { group, open } = props.item;
  const caret = open ? caretDownIcon : caretRightIcon;
  const failed = group.outcome !== null && group.outcome !== 'ok';
  const toggle = (event: React.MouseEvent) => {
    event.stopPropagation();
    props.toggle();
  };
  return (
    <>
      <span className="jp-Sandbox-caret" onClick={toggle}>
        {group.rows > 0 && <caret.react tag="span" className="jp-Sandbox-icon" />}
      </span>
      <span className="jp-Sandbox-title">
        <strong>{headingOf(group)}</strong>
        {group.cell !== null && <code>{titleOf(group)}</code>}
      </span>
      <span className="jp-Sandbox-summary">
        <span className="jp-Sandbox-fill">
          {countLabels(group).length ? (
            <CountList group={group} />
          ) : group.rows > 0 ? (
            counted(group.rows, 'record')
          ) : (
            timeOfDay(group.time)
          )}
          {group.rows > MAX_ROWS && ' (search to see all)'}
        </span>
        <span data-tone={failed ? 'warning' : 'quiet'}>
          {group.cell === null ? timeOfDay(group.time) : outcomeOf(group, props.running)}
        </span>
      </span>
    </>
  );
}

function Row(props: { record: AuditRecord; group: Group; kernel: KernelModel }): React.JSX.Element {
  const { record, group, kernel } = props;
  const { verb, subject, note, tone } = lineOf(record);
  const icon = tone === 'denied' ? blockedIcon : (ICONS.get(record.type) ?? eventIcon);
  const rule = offerFor(kernel, record);
  const allow = (event: React.MouseEvent) => {
    event.stopPropagation();
    void actions.allowBlocked(kernel, record, group);
  };
  return (
    <>
      <icon.react tag="span" className="jp-Sandbox-icon" />
      <span className="jp-Sandbox-verb">{verb}</span>
      <bdi className="jp-Sandbox-fill" title={subject}>
        {subject}
      </bdi>
      {rule ? (
        <button
          className="jp-Sandbox-link"
          tabIndex={-1}
          aria-label={`Blocked. Allow ${rule}`}
          onClick={allow}
        >
          Allow…
        </button>
      ) : (
        <span className="jp-Sandbox-note">{note}</span>
      )}
    </>
  );
}

export function RecordTree(props: {
  model: PanelModel;
  kernel: KernelModel;
  cache: LogCache;
  app: AppActions;
}): React.JSX.Element {
  const { model, kernel, cache, app } = props;
  const { layout } = model;
  const node = useRef<HTMLDivElement>(null);
  const anchor = useRef<(Position & { offset: number }) | null>(null);
  const [view, setView] = useState({ top: 0, height: 0 });
  const selected = model.selected && layout.find(model.selected);
  const items = layout.between(view.top - OVERSCAN, view.top + view.height + OVERSCAN);

  function measure(): void {
    const { scrollTop: top = 0, clientHeight: height = 0 } = node.current ?? {};
    const item = top > 0 ? model.layout.at(top) : null;
    anchor.current = item && { first: item.first, row: item.row, offset: top - item.top };
    setView(old => (old.top === top && old.height === height ? old : { top, height }));
  }

  useLayoutEffect(() => {
    const observer = new ResizeObserver(measure);
    observer.observe(node.current as Element);
    return () => observer.disconnect();
  }, []);

  // New cells arrive at the top. Someone who has scrolled down keeps their place.
  useLayoutEffect(() => {
    const item = anchor.current && layout.find(anchor.current);
    if (node.current && anchor.current && item) {
      node.current.scrollTop = item.top + (item.row === anchor.current.row ? anchor.current.offset : 0);
    }
    measure();
  }, [layout]);

  useLayoutEffect(() => {
    if (node.current && selected) {
      const { scrollTop, clientHeight } = node.current;
      node.current.scrollTop = model.selected?.atTop
        ? selected.top
        : Math.min(selected.top, Math.max(scrollTop, selected.top + selected.height - clientHeight));
      measure();
    }
  }, [model.selected, view.height]);

  useEffect(() => {
    const missing = [...items, ...(selected ? [selected] : [])].filter(
      item => item.row >= 0 && !cache.row(item.group, item.row),
    );
    const timer = setTimeout(
      () => missing.forEach(item => void cache.fetchPage(item.group, item.row)),
      SCROLL_PAUSE,
    );
    return () => clearTimeout(timer);
  });

  function choose(item: Item): void {
    model.select(item);
    if (
      item.row < 0 &&
      item.group.cell !== null &&
      !model.picked &&
      model.session instanceof NotebookAdapter
    ) {
      model.session.goTo(item.group);
    }
  }

  function enter(item: Item): void {
    const record = item.row < 0 ? undefined : cache.row(item.group, item.row);
    if (record && offerFor(kernel, record)) {
      void actions.allowBlocked(kernel, record, item.group);
    } else if (canGoTo(model, item.group)) {
      app.goTo(item.group);
    }
  }

  function onKeyDown(event: React.KeyboardEvent): void {
    const move = (y: number) => model.select(layout.at(selected ? y : view.top));
    const [top, bottom] = selected ? [selected.top, selected.top + selected.height] : [0, 0];
    const keys: Record<string, () => unknown> = {
      ArrowDown: () => move(bottom),
      ArrowUp: () => move(top - 1),
      PageDown: () => move(top + view.height),
      PageUp: () => move(top - view.height),
      Home: () => model.select(layout.at(0)),
      End: () => model.select(layout.at(layout.height)),
      ArrowRight: () => selected && model.setOpen(selected.group, true),
      ArrowLeft: () =>
        selected &&
        (selected.row < 0 ? model.setOpen(selected.group, false) : model.select({ ...selected, row: -1 })),
      Enter: () => selected && enter(selected),
      Escape: () => model.select(null),
    };
    const act = event.altKey || event.ctrlKey || event.metaKey ? undefined : keys[event.key];
    if (act) {
      event.preventDefault();
      event.stopPropagation();
      act();
    }
  }

  return (
    <div
      ref={node}
      className="jp-Sandbox-list"
      role="tree"
      tabIndex={0}
      aria-label="Cells and what they did, newest cell first"
      aria-activedescendant={selected ? idOf(selected) : undefined}
      onScroll={measure}
      onKeyDown={onKeyDown}
    >
      <div role="none" style={{ height: layout.height }}>
        {items.map(item => {
          const { group, row, open, top, height } = item;
          const record = row < 0 ? undefined : cache.row(group, row);
          return (
            <div
              key={idOf(item)}
              id={idOf(item)}
              role="treeitem"
              className={row < 0 ? 'jp-Sandbox-heading' : 'jp-Sandbox-row'}
              style={{ top, height }}
              aria-level={row < 0 ? 1 : 2}
              aria-expanded={row < 0 && group.rows > 0 ? open : undefined}
              aria-posinset={row < 0 ? undefined : row + 1}
              aria-setsize={row < 0 ? undefined : group.rows}
              aria-selected={selected?.top === top}
              data-seq={record?.seq}
              data-tone={record && lineOf(record).tone}
              onClick={() => choose(item)}
              onDoubleClick={() =>
                row < 0 ? model.setOpen(group, !open) : canGoTo(model, group) && app.goTo(group)
              }
            >
              {row < 0 && (
                <Heading
                  item={item}
                  running={kernel.status !== null}
                  toggle={() => model.setOpen(group, !open)}
                />
              )}
              {record && <Row record={record} group={group} kernel={kernel} />}
            </div>
          );
        })}
      </div>
    </div>
  );
}
