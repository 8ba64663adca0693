/** Small pieces that several views use. */

import type { LabIcon } from '@jupyterlab/ui-components';
import React, { useEffect, useState } from 'react';

import type { Counts } from '../api';
import { tally } from '../records';
import { messageOf } from '../text';

export function IconButton(props: {
  icon: LabIcon;
  label: string;
  onClick: () => unknown;
}): React.JSX.Element {
  return (
    <button
      className="jp-Sandbox-iconButton"
      title={props.label}
      aria-label={props.label}
      onClick={props.onClick}
    >
      <props.icon.react tag="span" className="jp-Sandbox-icon" />
    </button>
  );
}

export function Tally({ counts }: { counts: Counts }): React.JSX.Element {
  return (
    <span className="jp-Sandbox-tally">
      {tally(counts).map(({ text, tone }, index) => (
        <React.Fragment key={index}>
          {index > 0 && ', '}
          <span data-tone={tone}>{text}</span>
        </React.Fragment>
      ))}
    </span>
  );
}

/** In the place of content that is not there: nothing yet, or nothing at all. */
export function Placeholder(props: { title?: string; children?: React.ReactNode }): React.JSX.Element {
  return (
    <div className="jp-Sandbox-placeholder" role="status">
      {props.title && <h3>{props.title}</h3>}
      {props.children}
    </div>
  );
}

export function Alert(props: { tone: 'warning' | 'denied'; children: React.ReactNode }): React.JSX.Element {
  return (
    <div className="jp-Sandbox-alert" data-tone={props.tone} role="alert">
      {props.children}
    </div>
  );
}

/** The answer to `ask`, asked again when `key` changes. An answer to an earlier key is never given. */
export function useAnswer<T>(key: string, ask: () => Promise<T>): { answer?: T; error?: string } {
  const [state, setState] = useState<{ key: string; answer?: T; error?: string }>();
  useEffect(() => {
    let wanted = true;
    ask().then(
      answer => wanted && setState({ key, answer }),
      error => wanted && setState({ key, error: messageOf(error) }),
    );
    return () => {
      wanted = false;
    };
  }, [key]);
  return state?.key === key ? state : {};
}
