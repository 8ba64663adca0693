/** Small pieces that several views use. */

import type { LabIcon } from '@jupyterlab/ui-components';
import React, { useEffect, useState } from 'react';

import type { Group } from '../api-types';
import { messageOf } from '../format';
import { countLabels } from '../record-labels';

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
      // By the second click of a double click, another button may have moved under the pointer.
      onClick={event => event.detail > 1 || props.onClick()}
    >
      <props.icon.react tag="span" className="jp-Sandbox-icon" />
    </button>
  );
}

export function CountList({ group }: { group: Group }): React.JSX.Element {
  return (
    <span className="jp-Sandbox-counts">
      {countLabels(group).map(({ text, tone }, index) => (
        <React.Fragment key={index}>
          {index > 0 && ', '}
          <span data-tone={tone}>{text}</span>
        </React.Fragment>
      ))}
    </span>
  );
}

/** Stands in for content that is loading or empty. */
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

/** Calls `ask` whenever `key` changes, and returns its result. A result for an earlier key is dropped. */
export function useRequest<T>(key: string, ask: () => Promise<T>): { answer?: T; error?: string } {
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
